"""The base class of galaxy results."""

from typing import Any

from halfmode.runtime.results import Plottable

MOCK_DATA_NOTICE, CATALOGUE_RENDERING_NOTICE = "stand-in, not DREAMS", "catalogue-rendered"


class GalaxyResult(Plottable):
    """A result that is labelled if it derives from the mock suite (`stand_in`) or from catalogue-rendered images."""

    stand_in: Any

    @property
    def label(self) -> str | None:
        """The notice to store in output files, or None for images of a real simulation's particles."""
        if self.stand_in:
            return MOCK_DATA_NOTICE
        return CATALOGUE_RENDERING_NOTICE if getattr(self, "is_catalogue_rendered", False) else None

    @property
    def label_suffix(self) -> str:
        """The label in parentheses, to append to printed text. Empty without a label."""
        return f" ({self.label})" if self.label else ""
