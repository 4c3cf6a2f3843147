"""Per-lens modelling: the smooth fit by semi-linear inversion, and the subhalo scan of its residual."""
