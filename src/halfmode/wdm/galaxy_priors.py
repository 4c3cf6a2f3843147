"""The galaxy inputs of `halfmode limit`: a model, and either a table of hosts or the lenses' own fits."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import h5py
import numpy as np

from halfmode.lensing.data.likelihood_result import LensResult
from halfmode.runtime.errors import InputError
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.tables import TableRow
from halfmode.wdm.abundance_budget import ABUNDANCE_BUDGET
from halfmode.wdm.hosts import (
    Hosts,
    build_image_priors,
    encode_host_images,
    encode_lens_galaxies,
    format_clamp_note,
    read_hosts,
)
from halfmode.wdm.likelihood import DensityPriors
from halfmode.wdm.surface_density import JointAnalysisSettings

if TYPE_CHECKING:
    from halfmode.galaxies.predictor.model import GalaxyModel

# The fields of `JointAnalysisSettings` that have no effect without a galaxy model.
GALAXY_SETTING_KEYS = {
    "radial_profile",
    "host_concentration",
    "mass_definition",
    "infall_factor",
    "offset_sigma",
    "extrapolate",
    "zero_point",
}
# Those that have no effect if the model predicts the projected abundance.
_RADIAL_PROFILE_KEYS = {"radial_profile", "host_concentration"}
MOCK_SUITE_NOTE = "The galaxy model learnt from a stand-in, not DREAMS: this tests the method, and not dark matter."
EXTRAPOLATION_NOTE = "Predictions were extrapolated to hosts outside the galaxy model's training range."


def _find_fits(result: LensResult, hosts: StrPath | None) -> Path | None:
    """Return the file of lens fits that `hosts` names, or else the one that `result` records. None for a table."""
    if hosts is not None:
        return Path(hosts) if h5py.is_hdf5(hosts) else None
    if (recorded_path := result.record.get("fits")) is None:
        raise InputError("--galaxy-model needs the lenses' galaxies; give --hosts their fits, or a table of hosts")
    if not Path(recorded_path).is_file():
        raise InputError(f"the result's fits, {recorded_path}, no longer exist; give --hosts their new path")
    return Path(recorded_path)


def _validate_keys_unset(settings: JointAnalysisSettings, keys: set[str], explanation: str) -> None:
    if ineffective_keys := sorted(settings.model_fields_set & keys):
        raise InputError(f"--set {ineffective_keys[0]} {explanation}")


@dataclass(frozen=True)
class GalaxyInputs:
    """The validated inputs. `rows` is the host table by lens index, and `settings` has the model's `offset_sigma`."""

    settings: JointAnalysisSettings
    rows: dict[int, TableRow]
    model: GalaxyModel | None = None
    fits_path: Path | None = None

    @classmethod
    def open(
        cls,
        result: LensResult,
        hosts: StrPath | None,
        galaxy_model: StrPath | GalaxyModel | None,
        settings: JointAnalysisSettings,
    ) -> Self:
        """Read the host table and the model, and raise `InputError` for an input or a setting that has no effect."""
        fits_path = None if hosts is None and galaxy_model is None else _find_fits(result, hosts)
        rows = {} if hosts is None or fits_path else read_hosts(Path(hosts), result.names)
        has_images = fits_path is not None or any("image" in row.cells for row in rows.values())
        if galaxy_model is None:
            _validate_keys_unset(
                settings, GALAXY_SETTING_KEYS, "applies only to galaxy images; give --galaxy-model, or omit it"
            )
            if has_images:
                raise InputError(f"{hosts} lists galaxy images; give --galaxy-model to read them")
            return cls(settings, rows)
        if not has_images:
            raise InputError(f"{hosts} lists no image for the galaxy model to read; add the column image")
        if fits_path is None:
            _validate_keys_unset(settings, {"zero_point"}, "applies to lens fits; a table of hosts has a column for it")
        else:
            _validate_keys_unset(settings, {"extrapolate"}, "applies to a table of hosts, not to lens fits")
            if len(set(result.names)) < len(result.names):
                raise InputError(f"the lens names are not unique, so the fits in {fits_path} cannot be matched to them")
        from halfmode.galaxies import load_model  # torch takes seconds to import, and only galaxy images need it

        model = load_model(galaxy_model)
        if model.projected_radius_kpc is not None:
            _validate_keys_unset(settings, _RADIAL_PROFILE_KEYS, "has no effect on a model of the projected abundance")
            if "offset_sigma" not in settings.model_fields_set:
                settings = settings.replace({"offset_sigma": round(ABUNDANCE_BUDGET.sigma, 2)})
        return cls(settings, rows, model, fits_path)

    def write_priors(
        self, result: LensResult, hosts: Hosts, inverse_mass_grid: np.ndarray, priors: DensityPriors
    ) -> tuple[dict[int, str], list[str]]:
        """Write each valid galaxy's prediction into `priors`. Returns rejection reasons by lens index, and notes."""
        model, settings = self.model, self.settings
        if model is None:
            return {}, []
        if self.fits_path is None:
            rows = {index: row for index, row in self.rows.items() if not result.flagged[index]}
            embeddings, rejection_reasons = encode_host_images(settings, model, rows, hosts)
        else:
            index_by_name = {name: index for index, name in enumerate(result.names) if not result.flagged[index]}
            embeddings, rejection_reasons = encode_lens_galaxies(settings, model, self.fits_path, index_by_name)
        if not embeddings:
            return rejection_reasons, []
        indices, stacked_embeddings = np.array(list(embeddings)), np.stack(list(embeddings.values()))
        priors.set_rows(
            indices, build_image_priors(settings, model, stacked_embeddings, hosts[indices], inverse_mass_grid)
        )
        notes = [format_clamp_note(model, inverse_mass_grid)] if model.known.inverse_wdm[1] else []
        if model.notes:
            notes.append(f"The galaxy model was trained on {' '.join(model.notes)}")
        if model.stand_in:
            notes.append(MOCK_SUITE_NOTE)
        if settings.extrapolate:
            notes.append(EXTRAPOLATION_NOTE)
        return rejection_reasons, notes
