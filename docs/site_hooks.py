"""Hooks for mkdocs."""

import importlib
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
PUBLISHED = (
    "README.md",
    "CHANGELOG.md",
    "CITATION.cff",
    "docs/*.md",
    "docs/images/*",
    "docs/site.css",
    "examples/*.*",
    "src/halfmode/lensing/simulation/config/instruments.toml",
)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Lay the site out as the repository is, so that one link works in both."""
    of_theme = [file for file in files if file.src_dir != config.docs_dir]
    names = [path.relative_to(ROOT).as_posix() for pattern in PUBLISHED for path in sorted(ROOT.glob(pattern))]
    return Files([*of_theme, *(File(name, str(ROOT), config.site_dir, config.use_directory_urls) for name in names)])


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Under each package's heading in the API reference, list its public names. mkdocstrings skips lazy ones."""
    if page.file.name != "api":
        return markdown
    return re.sub(r"^## `(.+)`$", _with_entries, markdown, flags=re.MULTILINE)


def _with_entries(heading: re.Match[str]) -> str:
    package = importlib.import_module(heading[1])
    names = set(package.__all__) - {"lensing", "galaxies", "__version__"}
    functions_first = sorted(names, key=lambda name: (name[0].isupper(), name))
    return "\n\n".join([heading[0], *(f"::: {package.__name__}.{name}" for name in functions_first)])
