"""Readers of simulation files. They return physical kpc, M☉ and years, with no factors of h or the scale factor."""
