"""Checks that test_cuda.py runs in a subprocess, because numba selects its CUDA back end on first import."""

import logging
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from astropy.io import fits


def compile_every_kernel():
    import numba
    from numba import cuda
    from numba.cuda import dispatcher

    from halfmode.lensing.raytracing import cuda as kernels
    from halfmode.lensing.raytracing.halo_sampler import PLANE
    from halfmode.lensing.raytracing.profiles import DEFLECTOR
    from halfmode.lensing.raytracing.rays import SERSIC, SOURCE_TRANSFORM
    from halfmode.lensing.simulation.scene_batch import EXPOSURE

    # numba-cuda queries the driver for the compute capability when it compiles device functions.
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(9, 0))

    def get_array_type(dtype, dimension_count):
        return numba.typeof(np.empty((1,) * dimension_count, dtype))

    planes, table, float64, int64 = get_array_type(PLANE, 2), get_array_type("f4", 2), numba.float64, numba.int64
    stamps = get_array_type("f4", 1), get_array_type("i8", 2)
    signatures = {
        "draw_halos": (planes, get_array_type("i4", 2), int64, float64, float64, get_array_type(DEFLECTOR, 1), table),
        "compute_mass_sheets": (planes, table),
        "render_supersampled": (
            table,
            table,
            planes,
            get_array_type(SOURCE_TRANSFORM, 1),
            *stamps,
            get_array_type(SERSIC, 2),
            float64,
            get_array_type("f4", 3),
        ),
        "filter_rows": (get_array_type("f4", 3), table, int64, numba.float32, get_array_type("f4", 3)),
        "draw_white_noise": (get_array_type(EXPOSURE, 1), table),
        "add_noise": (table, table, get_array_type(EXPOSURE, 1)),
    }
    assert set(signatures) == {
        name for name, value in vars(kernels).items() if isinstance(value, dispatcher.CUDADispatcher)
    }
    for name, signature in signatures.items():
        ptx, _ = cuda.compile_ptx(getattr(kernels, name).py_func, signature, cc=(9, 0), device=False)
        assert ".visible .entry" in ptx
        if name in ("filter_rows", "draw_white_noise", "add_noise"):
            assert "f64" not in ptx
    check_low_occupancy_warning_is_suppressed()
    check_device_array_types_match_host()


def check_low_occupancy_warning_is_suppressed():
    from numba import cuda

    from halfmode.lensing.raytracing import cuda as kernels
    from halfmode.lensing.simulation.cuda_renderer import lock_kernel_launches

    with mock.patch.object(cuda, "gpus", mock.MagicMock()) as gpus:
        with warnings.catch_warnings(action="error"), lock_kernel_launches(torch.device("cuda", 3)):
            kernels.draw_white_noise[1, 128]
        gpus.__getitem__.assert_called_once_with(3)
    with pytest.warns(Warning, match="Grid size"):  # the warning is restored outside the context
        kernels.draw_white_noise[2, 128]


def check_device_array_types_match_host():
    """Use numba's real device arrays, which its CUDA simulator does not exercise."""
    import numba

    from halfmode.lensing.raytracing.halo_sampler import PLANE
    from halfmode.lensing.raytracing.rays import SERSIC
    from halfmode.lensing.simulation.cuda_renderer import _cast_device_memory

    for host_array, address in ((np.empty((3, 2), PLANE), 4096), (np.empty((3, 0), SERSIC), 0)):
        memory = SimpleNamespace(is_cpu=False, data_ptr=lambda address=address: address)
        with mock.patch("numba.cuda.cudadrv.devices._runtime"):
            view = _cast_device_memory(memory, host_array.shape, host_array.dtype)
        assert (view.shape, view.dtype, view.nbytes) == (host_array.shape, host_array.dtype, host_array.nbytes)
        assert int(view.device_ctypes_pointer.value or 0) == address
        assert str(view._numba_type_) == str(numba.typeof(host_array))


def check_images_match_cpu(directory):
    from halfmode.lensing import Simulator
    from halfmode.lensing.simulation.cuda_renderer import CudaRenderer

    psf = np.zeros((5, 5))
    psf[2, 2], psf[1, 4] = 0.7, 0.3
    fits.writeto(f"{directory}/psf.fits", psf)
    common_overrides = {
        "instrument.pixels": 10,
        "instrument.pixel_scale": 0.35,
        "subhalos.count": 6,
        "lens.theta_E": 1.1,
        "source.R_half": 0.6,  # large enough to be sampled by this small ray grid
        "source.faintest_surface": None,
        "source.magnitude": 19,
        "subhalos.mass_min": 1e9,
    }
    nfw_overrides = {"subhalos.profile": "nfw", "line_of_sight.mass_min": 3e8, "wdm.inverse_kev": 0.3}
    cases = [
        ("zhang2022", {"instrument.psf_file": f"{directory}/psf.fits"}),
        ("slacs", {"line_of_sight.mass_min": 1e8, "line_of_sight.planes": 2, "instrument.masked_share": 0}),
        ("mass-function", {**nfw_overrides, "line_of_sight.planes": 2, "accuracy.supersampling": 1}),
        ("zhang2022", {"subhalos.profile": "cored_nfw", "subhalos.collapsed_fraction": 0.5}),
    ]
    for preset, overrides in cases:
        cpu_simulator, gpu_simulator = (
            Simulator(preset, overrides=common_overrides | overrides, device=name) for name in ("cpu", "cuda")
        )
        assert isinstance(gpu_simulator.renderer, CudaRenderer)
        expected, noiseless, halo_free = (
            cpu_simulator.run([0, 1], **options) for options in ({}, {"noise": False}, {"halos": False})
        )
        noise = expected.parameters["instrument.background_rms"][:, None, None]
        noise = np.sqrt(noise**2 + abs(noiseless.images) / expected.parameters["instrument.exposure"][:, None, None])
        assert abs((gpu_simulator.run([0, 1]).images - expected.images) / noise).max() < 0.1, preset
        assert abs((halo_free.images - expected.images) / noise).max() > 1, preset

    check_torch_call_count()
    check_failed_self_test_falls_back_to_cpu()


def check_torch_call_count():
    from numba import cuda
    from torch.utils._python_dispatch import TorchDispatchMode

    from halfmode.lensing import Simulator
    from halfmode.lensing.simulation import cuda_renderer

    calls = []

    class CallRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **(kwargs or {}))

    simulator = Simulator("slacs", device="cuda")
    with (
        mock.patch.object(cuda_renderer, "kernels", mock.MagicMock()),
        mock.patch.multiple(cuda, to_device=None, device_array=None),  # these allocate through the driver
        CallRecorder(),
    ):
        simulator.run(range(32), on_device=True)
    assert 0 < len(calls) < 200


def check_failed_self_test_falls_back_to_cpu():
    from halfmode import InputError
    from halfmode.lensing import Simulator
    from halfmode.lensing.simulation import renderers
    from halfmode.lensing.simulation.cpu_renderer import CpuRenderer
    from halfmode.lensing.simulation.cuda_renderer import CudaRenderer

    def render_without_halos(renderer, scenes):
        return torch.as_tensor(CpuRenderer(renderer.config).render_images(scenes.remove_halos()))

    assert isinstance(Simulator("zhang2022", device="auto").renderer, CudaRenderer)
    renderers._measure_self_test_error.cache_clear()
    with (
        mock.patch.object(CudaRenderer, "render_images", render_without_halos),
        mock.patch.object(logging.getLogger("halfmode"), "warning") as log_warning,
    ):
        assert isinstance(Simulator("zhang2022", device="auto").renderer, CpuRenderer)
        with pytest.raises(InputError, match="differed from the CPU's"):
            Simulator("zhang2022", device="cuda")
    log_warning.assert_called_once()
    assert "Simulating on the CPU: self-test images" in log_warning.call_args.args[1]


if __name__ == "__main__":
    np.seterr(over="ignore")  # the CUDA simulator runs the uint64 hash on numpy scalars
    globals()[sys.argv[1]](*sys.argv[2:])
