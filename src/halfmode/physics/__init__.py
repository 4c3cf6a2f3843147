"""Formulas shared by the lensing and galaxy packages. No module here imports torch or reads files."""
