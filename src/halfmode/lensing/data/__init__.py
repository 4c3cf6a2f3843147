"""Lens data: tables, image files, built-in instruments, public data sets and stored likelihoods."""
