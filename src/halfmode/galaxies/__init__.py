"""Prediction of a galaxy's subhalo mass function from its image, after Filipp et al. 2025.

snapshot + halo catalogue -> `image`, `fit` -> `build` -> `train` -> `check`, `predict`
"""

import lazy_loader

# `__init__.pyi` lists the public names. Each is imported on first access.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
