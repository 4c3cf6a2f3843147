"""Learn what dark matter is from images of strong lenses and galaxies."""

import lazy_loader

from halfmode.runtime.cache_directories import redirect_unwritable_caches as _redirect_unwritable_caches

_redirect_unwritable_caches()

# The public names are listed in the stub beside this file, and each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
