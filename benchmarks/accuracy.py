"""Measure the figures of docs/validation.md that no single command gives. Name the parts to run, or none for all."""

import sys
import tempfile
import warnings
from itertools import product
from pathlib import Path

import numpy as np
from astropy.io import fits
from lenstronomy.LensModel.lens_model import LensModel
from timing import COSMOS, SLACS, STAMPS, start_table

from halfmode import lensing
from halfmode.imaging.noise import compute_noise_variance
from halfmode.inference.bias_correction import estimate_effective_calibration_size
from halfmode.inference.coverage import (
    METRIC_NAMES,
    SimulationPool,
    compute_set_metrics,
    estimate_with_bootstrap,
    iterate_terciles,
)
from halfmode.inference.grid_posterior import interpolate_rows
from halfmode.lensing.data.likelihood_result import MIN_SUBSTRUCTURE_LOG_EVIDENCE, compute_substructure_log_evidence
from halfmode.lensing.ratio_estimation.out_of_distribution import PEAK_INDEX
from halfmode.lensing.ratio_estimation.training_data import build_simulated_training_data
from halfmode.lensing.ratio_estimation.validation import (
    build_evaluation_config,
    evaluate_simulations,
    get_check_image_indices,
)
from halfmode.lensing.simulation.config import Galaxies
from halfmode.lensing.simulation.sources.catalogues import read_catalogue
from halfmode.studies.zhang2022 import NFW_OVERRIDES

import oracle  # isort: skip

warnings.simplefilter("ignore")
SURVEY_STAMPS = STAMPS.with_name("survey_stamps")
MODEL_NAMES = "zhang2022", "slacs"


def read_test_galaxies():
    return [record for record in read_catalogue(STAMPS, Galaxies()) if record.split == "test"]


def read_space_galaxies(splits=("test",)):
    """Read the resolved HST and JWST galaxies of `splits`: 64 in the test split, and 77 in the other two."""
    selection = Galaxies(where={"RESOLVED": True})
    catalogues = (read_catalogue(SURVEY_STAMPS / f"{name}.fits.gz", selection) for name in ("hst", "jwst"))
    return [record for catalogue in catalogues for record in catalogue if record.split in splits]


def compute_noise_map(simulation):
    return np.sqrt(
        compute_noise_variance(
            simulation.images,
            *(simulation.parameters[f"instrument.{key}"][:, None, None] for key in ("background_rms", "exposure")),
        )
    )


def compare_with_lenstronomy():
    simulator, max_pixel_errors, tolerance_fractions = lensing.Simulator("zhang2022", sources=COSMOS, seed=11), [], []
    x, y = (grid.ravel().astype("f4").astype(float) for grid in np.meshgrid(*[(np.arange(100) - 49.5) * 0.08] * 2))
    for index in range(300):
        samples, scene = simulator.scenes([index])
        source_placement = (samples[f"source.{name}"][0] for name in ("angle", "center_x", "center_y"))
        models, kwargs = lensing.to_lenstronomy(simulator.lens(index))
        light = oracle.build_source_kwargs(simulator.catalogue[scene.catalogue_indices[0]].load(), *source_placement)
        expected = oracle.render_image([name.replace("EPL", "EPL_NUMBA") for name in models], kwargs, light)
        max_pixel_errors.append(
            abs((simulator.run([index], noise=False).images[0] - expected) / oracle.compute_noise_rms(expected)).max()
        )
    quantiles = np.quantile(max_pixel_errors, [0.5, 0.99, 1]).round(3)
    print(f"Worst pixel of each of 300 images, in σ: median, 99%, maximum: {quantiles}")
    for index, gamma in enumerate([1.01, 1.1, 1.1, 2.9, 2.9, 2.99, *np.linspace(1.1, 2.9, 14)]):
        lens = lensing.Simulator("zhang2022", overrides={"gamma": gamma, "subhalos.count": 499}).lens(index)
        models, kwargs = lensing.to_lenstronomy(lens)
        expected = LensModel([name.replace("EPL", "EPL_NUMBA") for name in models]).alpha(x, y, kwargs)
        distances = np.hypot(x[:, None] - lens.halos["x"], y[:, None] - lens.halos["y"])
        nearest, nearest_distance = lens.halos[distances.argmin(1)], distances.min(1)
        tolerance = 1e-5 + 1e-4 * nearest["strength"] * nearest_distance ** (2 - nearest["shape"])
        non_singular = (
            np.minimum(nearest_distance, np.hypot(x - kwargs[0]["center_x"], y - kwargs[0]["center_y"])) > 0.01
        )
        tolerance_fractions.append(
            (np.hypot(*np.subtract(lens.deflection(x, y), expected)) / tolerance)[non_singular].max()
        )
    print(f"Worst ray of 20 lenses with 499 subhalos, as a fraction of the tolerance: {max(tolerance_fractions):.2f}")


def measure_tile_error():
    print_row = start_table(
        "Preset", "Scenes", "Worst pixel, 99% of scenes", "Worst pixel of all", "Largest Σ(difference/noise)²"
    )
    for preset, scene_count in {"zhang2022": 1000, "zhang2022-nfw": 1000, "slacs": 200, "mass-function": 200}.items():
        tiled, direct = (
            lensing.Simulator(preset, seed=12, overrides=overrides).run(range(scene_count), noise=False)
            for overrides in ({}, {"accuracy.tolerance": 0})
        )
        error = (tiled.images - direct.images) / compute_noise_map(direct)
        print_row(
            f"`{preset}`",
            scene_count,
            *(f"{x:.3f}σ" for x in np.quantile(abs(error).max((1, 2)), [0.99, 1])),
            f"{(error**2).sum((1, 2)).max():.2f}",
        )


def infer_lenstronomy_images():
    rng, records = np.random.default_rng(13), read_catalogue(COSMOS, Galaxies())
    for gamma in (1.5, 2.2, 2.6):
        with tempfile.TemporaryDirectory() as directory:
            for index in range(50):
                image = oracle.draw_image(rng, gamma, records[rng.integers(len(records))].load())
                fits.writeto(f"{directory}/{index}.fits", image, fits.Header({"PIXSCALE": 0.08}))
            print(
                f"True γ {gamma}: γ {lensing.infer('zhang2022', sorted(Path(directory).iterdir())).combined['gamma']}"
            )


def measure_bias():
    """Measure the `calibrated_on` of each shipped model's card, from validation galaxies and synthetic ones."""
    print_row = start_table("Model", "Its bias is the error of")
    for name in ("zhang2022", "zhang2022-toy", "zhang2022-high-mass", "slacs"):
        model, batches = lensing.load_model(name), []
        for simulation in build_simulated_training_data(model.config, STAMPS, 17, "cpu").iterate_held_out(12_000):
            evaluation, true_parameters = (
                model.evaluate(simulation.images, simulation.parameters),
                simulation.parameters["gamma"][:, None],
            )
            scores = interpolate_rows(model.axes, evaluation.log_ratio, true_parameters, 0)[:, None]
            batches.append((true_parameters, scores, simulation.galaxies, evaluation.statistics[:, PEAK_INDEX]))
        print_row(
            f"`{name}`",
            f"{estimate_effective_calibration_size(*map(np.concatenate, zip(*batches, strict=True))):.0f} lenses",
        )


def check_slope_recovery(model="zhang2022"):
    """Run `lens check` on the test galaxies, for sets of 50 and of 500."""
    galaxies_by_label = {
        label: read_catalogue(STAMPS, Galaxies(where={"PAPERCUT": is_bright, "SPLIT": "test"}))
        for label, is_bright in {"Bright": True, "Faint": False}.items()
    }
    for label, galaxies in (galaxies_by_label | {"Space": read_space_galaxies()}).items():
        result = lensing.check(model, sources=galaxies, n=4000, sizes=[50, 500], wrong_assumptions=label == "Bright")
        print(f"\n{label}: {result.headline}")
        print_row = start_table("Lenses", "True γ", *METRIC_NAMES)
        for check_row in result.rows:
            print_row(
                check_row.lenses,
                f"{check_row.truth['gamma']:.1f}" if check_row.truth else "All",
                *check_row.scores.values(),
            )
        for test in result.wrong_assumptions:
            print(f"{test.change}: {test.shifts['gamma']:+.3f}")


def compute_log_ratios_by_correction(model, simulator, rows, fixed_parameters):
    """Return the log ratios of simulated lenses without and with the bias correction, and their galaxies."""
    simulation = simulator.run(get_check_image_indices(rows), fixed_parameters)
    output = model.examine(simulation.images, simulation.parameters)
    log_ratios = {"Uncorrected": output.log_ratio, "Corrected": model.corrected(output.log_ratio, output.features)}
    return {label: model.on_grid(log_ratio) for label, log_ratio in log_ratios.items()}, simulation.galaxies


def measure_correction_effect():
    """Score `zhang2022` without and with its correction, on space galaxies outside the test split and on NFW halos."""
    model = lensing.load_model("zhang2022")
    config, pools_by_label = build_evaluation_config(model.config), {"Uncorrected": [], "Corrected": []}
    simulator = lensing.Simulator(config, sources=read_space_galaxies(("train", "validation")), seed=5)
    for index, gamma in enumerate((1.3, 1.6, 1.9, 2.2, 2.5, 2.7)):
        rows = range(1000 * index, 1000 * (index + 1))
        log_ratios, galaxies = compute_log_ratios_by_correction(model, simulator, rows, {"gamma": gamma})
        for label, pools in pools_by_label.items():
            pools.append(SimulationPool({"gamma": gamma}, log_ratios[label], galaxies))
    print_row = start_table("Sets of 50", "Nats per image", *METRIC_NAMES)
    for label, pools in pools_by_label.items():
        true_log_ratios = [
            interpolate_rows(model.axes, pool.log_ratio, np.full((1000, 1), pool.true_parameters["gamma"]))
            for pool in pools
        ]
        metrics = compute_set_metrics(model.prior, pools, [50], np.random.default_rng(0), 20)
        print_row(label, f"{np.mean(true_log_ratios):.2f}", *metrics.get_metrics(None, 0, 0).values())
    print_row = start_table("Sources", "Concentration factor", *pools_by_label)
    bright_galaxies = read_catalogue(STAMPS, Galaxies(where={"PAPERCUT": True}))
    for (label, sources), factor in product({"Bright": bright_galaxies, "Synthetic": None}.items(), (0.2, 1, 4, 10)):
        simulator = lensing.Simulator(config, sources=sources, overrides=NFW_OVERRIDES)
        fixed_parameters = {"subhalos.concentration_factor": factor}
        log_ratios, _ = compute_log_ratios_by_correction(model, simulator, range(400), fixed_parameters)
        print_row(
            label, factor, *(f"{model.axes['gamma'][curves.mean(0).argmax()]:.2f}" for curves in log_ratios.values())
        )


def measure_rounding_sensitivity():
    rng = np.random.default_rng(18)
    for name in MODEL_NAMES:
        model, simulation = lensing.load_model(name), lensing.Simulator(name, seed=18).run(range(400))
        jittered = (simulation.images * (1 + 1e-6 * rng.choice([-1, 1], simulation.images.shape))).astype("f4")
        before, after = (
            model.evaluate(images, simulation.parameters).log_ratio for images in (simulation.images, jittered)
        )
        print(
            f"{name}: a millionth of each pixel moves the ln L of 400 lenses by at most {abs(after - before).max():.4f}"
        )


def measure_flag_rates():
    rng, galaxies, rates_by_model = np.random.default_rng(14), read_test_galaxies(), {}
    for name in MODEL_NAMES:
        model = lensing.load_model(name)
        simulator = lensing.Simulator(build_evaluation_config(model.config), sources=galaxies, seed=14)
        evaluation = evaluate_simulations(model, simulator, range(6000), {}, None)
        slope_bins, count_bins = (
            list(iterate_terciles(evaluation.parameters[key][:, None])) for key in ("gamma", "subhalos.count")
        )
        rates = {"Good simulations": evaluation.flagged.mean()}
        rates["The worst of 3×3 bins of slope and abundance"] = max(
            evaluation.flagged[slope_bin & count_bin].mean() for slope_bin in slope_bins for count_bin in count_bins
        )
        rows, samples = range(400), simulator.draws(range(400))
        valid, noiseless = simulator.run(rows), simulator.run(rows, noise=False)
        unlensed = {"lens.theta_E": 1e-3, "subhalos.count": 0}
        no_lens_light = {"lens_light.magnitude": 40} if model.config.lens_light else {}
        noise = valid.images - noiseless.images
        background = valid.parameters["instrument.background_rms"][:, None, None]
        y, x = np.mgrid[-49.5:50, -49.5:50]
        angle, offset = rng.uniform(0, np.pi, (400, 1, 1)), rng.uniform(-35, 35, (400, 1, 1))
        trail = 30 * background * np.exp(-0.5 * ((x * np.cos(angle) + y * np.sin(angle) - offset) / 1.5) ** 2)
        corrupted_images = {
            "Flux × 1000": valid.images * 1000,
            "Noise × 3": noiseless.images + 3 * noise,
            "A blank field": noise / compute_noise_map(noiseless) * background,
            "An unlensed galaxy": simulator.run(rows, unlensed | no_lens_light).images,
            "A PSF 30% too wide": simulator.run(
                rows, {"instrument.psf_fwhm": 1.3 * samples["instrument.psf_fwhm"]}
            ).images,
            "A satellite trail, 30σ bright": valid.images + trail,
        }
        if no_lens_light:
            corrupted_images["A lens galaxy with no arcs"] = simulator.run(rows, {"source.magnitude": 40}).images
        else:
            corrupted_images["The 13 real SLACS lenses"] = np.array(
                [np.load(path) for path in SLACS.parent.glob("*.npy")]
            )
        for corruption, images in corrupted_images.items():
            statistics = model.evaluate(
                images.astype("f4"), {key: values[: len(images)] for key, values in valid.parameters.items()}
            ).statistics
            rates[corruption] = model.reference.find_outliers(statistics).any(1).mean()
        rates_by_model[name] = rates
    print_row = start_table("Fraction flagged", *(f"`{name}`" for name in rates_by_model))
    for corruption in dict.fromkeys(corruption for rates in rates_by_model.values() for corruption in rates):
        print_row(
            corruption,
            *(f"{rates[corruption]:.1%}" if corruption in rates else "" for rates in rates_by_model.values()),
        )


def format_detection_rate(model, evaluation, set_size, rng):
    """Format the fraction of resampled sets of unflagged lenses that give a slope. The error is over galaxies."""

    def compute_detection_rate(substructure):
        counts = rng.multinomial(set_size, np.full(len(substructure), 1 / len(substructure)), 500)
        return np.mean(
            compute_substructure_log_evidence(model.prior, counts @ substructure) >= MIN_SUBSTRUCTURE_LOG_EVIDENCE
        )

    unflagged = ~evaluation.flagged
    return format(
        estimate_with_bootstrap(
            evaluation.substructure[unflagged],
            evaluation.groups[unflagged],
            rng,
            compute_detection_rate,
            replicate_count=12,
        ),
        ".1%",
    )


def measure_detection_rates():
    """Measure how often a slope is reported: for halo-free sets, and for sets of 20 with the preset's halos."""
    rng, lens_counts = np.random.default_rng(16), {1.9: 600, 2.2: 200, 2.8: 100}
    print_row = start_table(
        "Model",
        "Sources",
        *(f"No halos, {lens_count}" for lens_count in (13, 50, 500)),
        *(f"γ = {gamma}, 20" for gamma in lens_counts),
    )
    for name in MODEL_NAMES:
        model = lensing.load_model(name)
        no_halos = {"subhalos.count": 0} | ({"line_of_sight.amplitude": 0} if model.config.line_of_sight else {})
        populations = {"Test galaxies": read_test_galaxies(), "Space": read_space_galaxies(), "Synthetic": None}
        for label, sources in populations.items():
            simulator = lensing.Simulator(build_evaluation_config(model.config), sources=sources, seed=16)
            halo_free = evaluate_simulations(model, simulator, range(1500), no_halos, None)
            cells = [format_detection_rate(model, halo_free, size, rng) for size in (13, 50, 500)]
            for index, (gamma, lens_count) in enumerate(lens_counts.items(), start=2):
                evaluation = evaluate_simulations(
                    model, simulator, range(1000 * index, 1000 * index + lens_count), {"gamma": gamma}, None
                )
                cells.append(format_detection_rate(model, evaluation, 20, rng))
            print_row(f"`{name}`", label, *cells)


def evaluate_slacs():
    """Run the model on the real lenses, and on sets of 13 simulated ones with physical halos."""
    model, rng, galaxies = lensing.load_model("slacs"), np.random.default_rng(15), read_test_galaxies()
    print(lensing.infer(model, SLACS))
    print_row = start_table("Halos", "Abundance", "Sets of 13 that give a slope")
    cases = [(profile, factor, np.inf) for profile in ("nfw", "truncated_nfw") for factor in (1 / 3, 1, 3)]
    cases += [("truncated_nfw", 1, kev) for kev in (5, 3, 2)] + [("power_law", 1, np.inf), ("nfw", 0, np.inf)]
    for profile, factor, kev in cases:
        overrides = {"subhalos.count": None, "subhalos.placement": "field", "wdm.particle_kev": kev}
        if profile == "power_law":
            overrides["gamma"] = 2.0
        # pyHalo's 0.025 per kpc², for a host of 2e13 M☉ at z = 0.2.
        overrides["subhalos.log10_surface_density"] = np.log10(max(factor, 1e-6) * 0.025 * 2**0.55 * 0.7**0.37)
        overrides |= {"subhalos.profile": profile, "line_of_sight.profile": profile, "line_of_sight.amplitude": factor}
        simulator = lensing.Simulator(
            build_evaluation_config(model.config), sources=galaxies, overrides=overrides, seed=15
        )
        evaluation = evaluate_simulations(model, simulator, range(250), {}, None)
        name = profile + (f", {kev} keV" if kev < np.inf else "") if factor else "None"
        print_row(name, f"× {factor:.2g}", format_detection_rate(model, evaluation, 13, rng))


PARTS = {
    "against_lenstronomy": compare_with_lenstronomy,
    "tiles": measure_tile_error,
    "drawn_by_lenstronomy": infer_lenstronomy_images,
    "bias": measure_bias,
    "slopes": check_slope_recovery,
    "correction": measure_correction_effect,
    "steadiness": measure_rounding_sensitivity,
    "trust": measure_flag_rates,
    "substructure": measure_detection_rates,
    "slacs": evaluate_slacs,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
