"""File I/O, settings, progress reporting and parallel execution. No module here depends on astronomy."""

__version__ = "0.2.0"
