"""Strong lenses: config -> scenes -> images -> estimator -> one likelihood per lens -> their product."""

import lazy_loader

# The public names are listed in the stub beside this file, and each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
