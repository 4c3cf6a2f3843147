"""Fits of the subhalo mass function to binned subhalo counts."""
