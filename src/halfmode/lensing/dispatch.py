"""`lens infer`: dispatch to the neural ratio estimator for a trained model, or to per-lens fits for a config."""

from collections.abc import Mapping, Sequence
from typing import Any

from halfmode.imaging.observation import Observation
from halfmode.inference.devices import choose_device
from halfmode.lensing.data.inputs import as_list
from halfmode.lensing.data.likelihood_result import LensResult
from halfmode.lensing.modelling.collection import LensFits
from halfmode.lensing.population.evaluation import infer_population
from halfmode.lensing.ratio_estimation.evaluation import Input, infer_with_network
from halfmode.lensing.ratio_estimation.model import LensModel, ModelLike, is_config, load_model
from halfmode.lensing.simulation.config import LensConfig
from halfmode.runtime.errors import InputError
from halfmode.runtime.gpus import validate_device_name
from halfmode.runtime.output_reservations import with_reserved_output
from halfmode.runtime.outputs import StrPath, validate_output_path
from halfmode.runtime.workers import Workers


@with_reserved_output
def infer(
    model: ModelLike | LensConfig,
    inputs: Input | Observation | LensFits | Sequence[Input | Observation],
    output: StrPath | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    threads: int | None = None,
    device: str = "auto",
    scheduler: Any = None,
    overwrite: bool = False,
    compare: bool = False,
) -> LensResult:
    """Compute each lens's likelihood, and combine them into a posterior.

    A lens that is out of the model's training distribution, or that duplicates another's pixels, is flagged and
    excluded. If every lens is flagged, `InputError` is raised.

    Args:
        model: A trained model, or a config such as "mass-function". With a config, each lens is fitted, or its stored
            fit is read, and its likelihood is computed from the fit's residuals.
        inputs: Image files, tables of lenses, datasets, `Observation`s or arrays.
        output: An HDF5 file. With a config, an interrupted run resumes from it.
        overrides: Values that files and tables omit, by column, such as `{"z_lens": 0.2}` or `{"pixel_scale": 0.05}`
            in arcsec.
        threads: The number of threads; by default one for each core.
        device: "cpu", "cuda", or "auto" for a GPU that passes a self-test. Fits use a GPU only for "cuda".
        scheduler: A Dask scheduler's address, or a `Client`, to run on.
        overwrite: Replace existing outputs.
        compare: Also simulate a few lenses at the posterior mean, for the HTML report.

    Returns:
        Each lens's log likelihood ratio on a grid, and the posterior of their product. Lenses that show no halos give
        the status "no substructure" instead of a slope.
    """
    if output is not None:
        validate_output_path(output, overwrite)
    if not isinstance(model, LensModel) and is_config(model):
        return infer_population(model, inputs, output, overrides, device, Workers(threads, scheduler), overwrite)
    assert not isinstance(model, LensConfig)
    # Dask workers choose their device themselves, so a login node needs no GPU.
    validate_device_name(device)
    lens_model = load_model(model) if scheduler is not None else load_model(model).to(choose_device(device))
    input_list = as_list(inputs)
    if any(isinstance(item, Observation | LensFits) for item in input_list):
        raise InputError(
            f"the trained model {lens_model.name} takes files, datasets or arrays, and no fit or Observation"
        )
    return infer_with_network(
        lens_model,
        input_list,
        output,
        overrides=overrides or {},
        threads=threads,
        device=device,
        scheduler=scheduler,
        overwrite=overwrite,
        compare=compare,
    )
