"""Simulation of lens images: parameter sampling, scene construction, rendering and stored datasets."""
