"""`halfmode reproduce`, which dispatches to one paper's reproduction."""

import inspect
from collections.abc import Callable
from typing import Any

from halfmode.runtime.errors import InputError, suggest_name
from halfmode.runtime.outputs import StrPath
from halfmode.studies import filipp2025, zhang2022
from halfmode.studies.zhang2022_result import Reproduction

AnyReproduction = Reproduction | filipp2025.Reproduction
PAPERS: dict[str, Callable[..., AnyReproduction]] = {
    "zhang2022": zhang2022.reproduce_zhang2022,
    "filipp2025": filipp2025.reproduce_filipp2025,
}


def reproduce(paper: str, output: StrPath, **options: Any) -> AnyReproduction:
    """Reproduce a paper's figures, and compare its published values with halfmode's on an HTML page.

    Args:
        paper: "zhang2022" or "filipp2025".
        output: The output directory for the figures and the page.
        **options: `recipe`, `minutes`, `overrides`, `seed`, `threads`, `device` and `overwrite`, as for training.
            zhang2022 also takes `sources`, `retrain` and `sets`; filipp2025 takes `suite`, `galaxy_count`, `views` and
            `scheduler`.

    Returns:
        The reproduced values, and the path of the page.
    """
    if paper not in PAPERS:
        raise InputError(f"unknown paper '{paper}'; {suggest_name(paper, PAPERS)}")
    reproduce_paper = PAPERS[paper]
    if unsupported_options := sorted(set(options) - set(inspect.signature(reproduce_paper).parameters)):
        raise InputError(f"{', '.join(unsupported_options)} does not apply to {paper}")
    return reproduce_paper(output, **options)
