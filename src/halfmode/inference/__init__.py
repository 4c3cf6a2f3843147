"""Simulation-based inference: networks, training and grid posteriors. The package is independent of astronomy."""
