"""Time halfmode against other lens simulators, on one core. Needs caustics and jaxtronomy: see docs/performance.md."""

import os
import tempfile
import warnings

ALL_CORES = os.sched_getaffinity(0)
os.sched_setaffinity(0, [min(ALL_CORES)])
warnings.simplefilter("ignore")

import jax
import numpy as np
import torch
from astropy.cosmology import Planck15
from caustics.lenses import func
from jaxtronomy.LensModel.Profiles import epl, nfw, tnfw
from lenstronomy.LensModel.lens_model import LensModel
from timing import measure_min_time, start_table

from halfmode import lensing

import oracle  # isort: skip

torch.set_num_threads(1)
jax.config.update("jax_enable_x64", False)
X, Y = (component.ravel() for component in np.meshgrid(*[(np.arange(100) - 49.5) * 0.08] * 2))
HALO_COUNT, IMAGE_COUNT = 250, 20_000


def measure_caustics_ms(profile, kwargs):
    """Time the summed deflection in caustics, at its fastest number of halos per call."""
    x, y = torch.tensor(X, dtype=torch.float32), torch.tensor(Y, dtype=torch.float32)
    parameters = {key: torch.tensor([[halo[key]] for halo in kwargs], dtype=torch.float32) for key in kwargs[0]}

    def compute_deflections(rows):
        centres = parameters["center_x"][rows], parameters["center_y"][rows]
        if profile == "power_law":
            e = torch.hypot(parameters["e1"][rows], parameters["e2"][rows])
            shape = (1 - e) / (1 + e), torch.atan2(parameters["e2"][rows], parameters["e1"][rows]) / 2
            return func.reduced_deflection_angle_epl(
                *centres, *shape, parameters["theta_E"][rows], parameters["gamma"][rows] - 1, x, y, 6
            )
        if profile == "nfw":
            return func.physical_deflection_angle_nfw(
                *centres, 1e8 + 0 * centres[0], 12 + 0 * centres[0], 2e11, 1300.0, x, y
            )
        return func.physical_deflection_angle_tnfw(
            *centres, parameters["Rs"][rows], 5 + 0 * centres[0], x, y, 1e8, 1300.0
        )

    @torch.inference_mode()
    def sum_deflections(batch_size):
        return sum(
            torch.stack([component.sum(0) for component in compute_deflections(slice(i, i + batch_size))])
            for i in range(0, HALO_COUNT, batch_size)
        )

    return 1e3 * min(
        measure_min_time(lambda batch_size=batch_size: sum_deflections(batch_size), 2) for batch_size in (1, 2, 5, 25)
    )


def measure_jaxtronomy_ms(profile, kwargs):
    """Time the summed deflection in JAXtronomy, compiled in float32, with the faster of `scan` and `vmap`."""
    derivatives = {"power_law": epl.EPL, "nfw": nfw.NFW, "truncated_nfw": tnfw.TNFW}[profile]().derivatives
    halos = {key: np.array([halo[key] for halo in kwargs], "f4") for key in kwargs[0]}
    x, y = X.astype("f4"), Y.astype("f4")

    def compute_deflection(halo):
        return jax.numpy.stack(derivatives(x, y, **halo)).astype("f4")

    scan_sum = jax.jit(
        lambda parameters: jax.lax.scan(
            lambda total, halo: (total + compute_deflection(halo), None), np.zeros((2, X.size), "f4"), parameters
        )[0]
    )
    vmap_sum = jax.jit(lambda parameters: jax.vmap(compute_deflection)(parameters).sum(0))
    return 1e3 * min(
        measure_min_time(lambda run=run: run(halos).block_until_ready(), 2) for run in (scan_sum, vmap_sum)
    )


def measure_image_ms(preset, overrides, threads=1, image_count=IMAGE_COUNT):
    """Time `lensing.simulate` per image, including noise and file output."""
    with tempfile.TemporaryDirectory() as directory:
        options = {"overrides": overrides, "threads": threads, "device": "cpu", "overwrite": True}
        return (
            1e3
            * measure_min_time(lambda: lensing.simulate(preset, image_count, f"{directory}/x.h5", **options), 1)
            / image_count
        )


def compare_profiles():
    print_row = start_table("Profile", "lenstronomy", "JAXtronomy", "caustics", "Our direct sum", "Our whole image")
    for profile in ("power_law", "nfw", "truncated_nfw"):
        overrides = {"subhalos.profile": profile}
        fixed_overrides = {"subhalos.count": HALO_COUNT} | ({"gamma": 2} if profile == "power_law" else {})
        lens = lensing.Lens(lensing.Simulator("zhang2022", overrides=overrides | fixed_overrides).lens(0).halos)
        models, kwargs = lensing.to_lenstronomy(lens)
        model = LensModel(models)
        peer_ms = (
            1e3 * measure_min_time(lambda: model.alpha(X, Y, kwargs), 2),
            measure_jaxtronomy_ms(profile, kwargs),
            measure_caustics_ms(profile, kwargs),
        )
        halfmode_ms = (
            1e3 * measure_min_time(lambda: lens.deflection(X, Y), 20),
            measure_image_ms("zhang2022", overrides),
        )
        print_row(
            profile,
            *(f"{ms:.3g} ms" for ms in peer_ms),
            *(f"{ms:.3g} ms, **{min(peer_ms) / ms:.0f}×**" for ms in halfmode_ms),
        )


def compare_multi_plane():
    print_row = start_table("Multi-plane", "Components", "lenstronomy", "Ours", "Largest difference")
    for name, log_half_mode_mass in (("pyHalo, cold", 0), ("pyHalo, warm", 7.5)):
        models, redshifts, kwargs, _ = oracle.draw_pyhalo_realisation(
            log_half_mode_mass, log_mlow=7
        ).lensing_quantities()
        models, redshifts, kwargs = ["SIS", *models], [0.5, *redshifts], [{"theta_E": 1.0}, *kwargs]
        reference_model = LensModel(
            models, z_source=1.5, lens_redshift_list=redshifts, multi_plane=True, cosmo=Planck15
        )
        pyhalo_lens = lensing.from_lenstronomy(models, kwargs, redshifts, 1.5)
        calls = (
            lambda: reference_model.ray_shooting(X / 2, Y / 2, kwargs),
            lambda: pyhalo_lens.ray_shooting(X / 2, Y / 2),
        )
        lenstronomy_ms, halfmode_ms = (1e3 * measure_min_time(call, 2) for call in calls)
        difference = abs(np.subtract(calls[0](), calls[1]())).max()
        print_row(
            f"{name}: rays",
            len(models),
            f"{lenstronomy_ms:.3g} ms",
            f"{halfmode_ms:.3g} ms, **{lenstronomy_ms / halfmode_ms:.0f}×**",
            f"{difference:.1e}″",
        )
    lens = lensing.Simulator("slacs", overrides={"subhalos.count": 1500}).lens(0)
    models, kwargs = lensing.to_lenstronomy(lens)
    models = [name.replace("EPL", "EPL_NUMBA") for name in models]  # lenstronomy's faster power law
    reference_model = LensModel(
        models, z_source=lens.z_source, lens_redshift_list=list(lens.redshifts), multi_plane=True, cosmo=Planck15
    )
    x, y = (component.ravel() for component in np.meshgrid(*[(np.arange(200) - 99.5) * 0.02] * 2))
    lenstronomy_ms = 1e3 * measure_min_time(lambda: reference_model.ray_shooting(x, y, kwargs), 1)
    halfmode_ms = measure_image_ms("slacs", {"subhalos.count": 1500}, image_count=1000)
    difference = abs(np.subtract(reference_model.ray_shooting(x, y, kwargs), lens.ray_shooting(x, y))).max()
    print_row(
        "`slacs`: its rays, our whole image",
        len(models),
        f"{lenstronomy_ms:.0f} ms",
        f"{halfmode_ms:.3g} ms, **{lenstronomy_ms / halfmode_ms:.0f}×**",
        f"{difference:.1e}″",
    )


def measure_two_core_speedup():
    one_core_ms = measure_image_ms("zhang2022", {})
    os.sched_setaffinity(0, ALL_CORES)
    two_core_ms = measure_image_ms("zhang2022", {}, threads=2)
    print(
        f"\nTwo cores: {two_core_ms:.3f} ms an image, {one_core_ms / two_core_ms:.2f}× one core's {one_core_ms:.3f} ms"
    )


if __name__ == "__main__":
    compare_profiles()
    compare_multi_plane()
    measure_two_core_speedup()
