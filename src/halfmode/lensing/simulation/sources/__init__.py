"""Source galaxies: real postage stamps, procedural galaxies, and mixtures of both."""
