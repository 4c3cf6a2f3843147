"""Likelihoods for the parameters of a halo population, from the residuals of each lens's smooth-model fit."""
