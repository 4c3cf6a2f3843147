"""Render sections of text, tables and figures as one self-contained HTML page."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from halfmode.runtime import __version__
from halfmode.runtime.file_format import FORMAT_VERSION
from halfmode.runtime.outputs import StrPath, write_atomically
from halfmode.runtime.plotting import encode_data_url


@dataclass(frozen=True)
class Table:
    """A table whose cells are converted with `str`."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Section:
    """A titled sequence of `blocks`: paragraphs, tables and figures. All text is HTML-escaped."""

    title: str
    blocks: Sequence[str | Table | Figure]


@cache
def _create_environment() -> Environment:
    environment = Environment(loader=PackageLoader("halfmode.report", "."), autoescape=True, auto_reload=False)
    environment.filters["data_url"] = encode_data_url
    environment.globals.update(version=__version__, format_version=FORMAT_VERSION)
    return environment


def render_template(template_name: str, path: Path, **context: Any) -> None:
    """Stream a template to `path`. Iterators in `context` are consumed as the page is written, in constant memory."""
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(_create_environment().get_template(template_name).generate(context))


def write_page(
    path: StrPath, title: str, summary_text: str, sections: Sequence[Section], overwrite: bool = False
) -> None:
    """Write `sections` to `path` as HTML. `summary_text` states the result, and is shown below the title."""
    with write_atomically(path, overwrite) as temporary_path:
        render_template("page.html", temporary_path, title=title, summary_text=summary_text, sections=sections)
