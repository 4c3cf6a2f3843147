"""Base classes of the API's results. Dataclass subclasses set `repr=False`, to inherit `__repr__`."""

import html
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def format_truncation_notice(total_count: int, listed_count: int) -> list[str]:
    """Return the last line of a summary that lists `listed_count` of `total_count` items, or [] if it lists all."""
    return [f"and {total_count - listed_count:,} more; --json lists them all"] if total_count > listed_count else []


class Printable:
    """A result whose `repr` is its text summary, so that notebooks display the summary."""

    def __repr__(self) -> str:
        return str(self)


class Plottable(Printable, ABC):
    """A result that notebooks display as its text summary above its figure."""

    @abstractmethod
    def plot(self, **options: Any) -> "Figure":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Plot this result as a matplotlib figure."""

    def _repr_html_(self) -> str:
        from halfmode.runtime.plotting import format_image_tag

        return f'<pre style="white-space: pre-wrap">{html.escape(str(self))}</pre>{format_image_tag(self.plot())}'
