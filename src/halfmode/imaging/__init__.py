"""Telescope images, independent of what they show: FITS input, flux units, WCS, noise, PSFs and resampling."""
