"""Selection of the CPU or CUDA renderer. A GPU is used only if it reproduces the CPU's images in a self-test."""

from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from halfmode.lensing.simulation.config import LensConfig, load_config
from halfmode.lensing.simulation.cpu_renderer import CpuRenderer
from halfmode.lensing.simulation.custom_profiles import has_custom_profile
from halfmode.lensing.simulation.sampling import ParameterSamples
from halfmode.lensing.simulation.scenes import draw_scenes
from halfmode.lensing.simulation.sources.catalogues import open_sources
from halfmode.lensing.simulation.sources.population import SourcePopulation
from halfmode.runtime.gpus import is_cuda_simulated, should_use_gpu

if TYPE_CHECKING:
    import torch

# A small image that exercises every kernel: power-law subhalos on the arcs, NFW halos on other planes, lens light and
# noise.
SELF_TEST_OVERRIDES = {
    "instrument.pixels": 10,
    "instrument.pixel_scale": 0.35,
    "source.R_half": 0.6,
    "source.faintest_surface": None,
    "source.magnitude": 19,
    "subhalos.count": 6,
    "subhalos.mass_min": 1e9,
    "line_of_sight.profile": "truncated_nfw",
    "line_of_sight.mass_min": 1e8,
    "line_of_sight.planes": 2,
    "accuracy.tolerance": 0,
}
SELF_TEST_IMAGE_COUNT = 2
SELF_TEST_TOLERANCE = 1e-3  # relative to the brightest pixel


def choose_renderer(config: LensConfig, device: str) -> Callable[[LensConfig], Any]:
    """Return a factory of renderers on `device`, for `config` and for its copies with higher supersampling."""
    return (
        _get_cuda_renderer_factory(_get_gpu_device())
        if should_use_gpu(device, "Simulating", partial(_check_gpu_rendering, config))
        else CpuRenderer
    )


def _get_gpu_device() -> torch.device:
    from halfmode.inference.devices import choose_device, get_local_gpu

    return choose_device("cpu") if is_cuda_simulated() else get_local_gpu()


def _get_cuda_renderer_factory(gpu: torch.device) -> Callable[[LensConfig], Any]:
    from halfmode.lensing.simulation.cuda_renderer import CudaRenderer

    return partial(CudaRenderer, device=gpu)


def _check_gpu_rendering(config: LensConfig) -> str:
    """Return the reason why `config` cannot be rendered on a GPU, or an empty string if it can."""
    from halfmode.inference.devices import check_torch_gpu

    if not is_cuda_simulated() and (failure_reason := check_torch_gpu()):
        return failure_reason
    if has_custom_profile(config):
        return "registered profiles are supported only on the CPU"
    if find_spec("numba_cuda") is None:
        return "halfmode was installed without the extra 'gpu'"
    error = _measure_self_test_error(_get_gpu_device())
    return "" if error < SELF_TEST_TOLERANCE else f"self-test images on the GPU differed from the CPU's by {error:.1%}"


@cache
def _measure_self_test_error(gpu: torch.device) -> float:
    """Return the maximum difference between the GPU's and the CPU's self-test images, relative to their peak."""
    config = load_config("slacs", SELF_TEST_OVERRIDES)
    population = SourcePopulation(config, 0, *open_sources(None, config.galaxies))
    scenes = draw_scenes(config, ParameterSamples(config, 0, np.arange(SELF_TEST_IMAGE_COUNT)), population)
    expected = CpuRenderer(config).render_images(scenes)
    actual = _get_cuda_renderer_factory(gpu)(config).render_images(scenes).cpu().numpy()
    return float(abs(actual - expected).max() / expected.max())
