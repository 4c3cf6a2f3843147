"""A fit's config as a TOML file to edit."""

from halfmode.lensing.modelling.mass import FIRST_MULTIPOLE, SMOOTH_PARAMETERS
from halfmode.lensing.modelling.results import LensFit
from halfmode.runtime.outputs import StrPath, write_text
from halfmode.runtime.settings import format_toml


def write_fit_config(fit: LensFit, path: StrPath, overwrite: bool) -> None:
    """Write `fit.fit_config`. Each mass parameter that it does not set is listed as a comment, at its fitted value."""
    config = dict(fit.fit_config)
    lens = config.pop("lens", {})
    comments = [
        f"# {name} = {fit.parameters[name].mean:.4f}  # ± {fit.parameters[name].std:.4f}"
        for name in SMOOTH_PARAMETERS[:FIRST_MULTIPOLE]
        if fit.parameters and name not in lens
    ]
    write_text(
        path, "\n".join(["[lens]", *format_toml(lens).splitlines(), *comments, "", format_toml(config)]), overwrite
    )
