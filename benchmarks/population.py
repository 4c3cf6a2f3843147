"""Calibration of the population likelihood, and tests of the particle-mass limit that uses it.

python benchmarks/population.py fit DIRECTORY POOL...     fit and store pools of `population_pools.py`
python benchmarks/population.py calibrate DIRECTORY       write the calibration, from the training pools
python benchmarks/population.py smoothing DIRECTORY       the emulator's error, on lenses of a training pool
python benchmarks/population.py test DIRECTORY [POOL...]  the limit's coverage, on surveys from the test pools
python benchmarks/population.py nats DIRECTORY            information on 1/M per lens of the pool `fixed-density`
python benchmarks/population.py collapsed DIRECTORY       the collapsed fraction of the pools `collapsed-0.0` and `-0.5`
python benchmarks/population.py collapsed-mocks           the coverage of that fraction on mock lenses
"""

import json
import sys
from dataclasses import asdict, replace
from itertools import islice, product
from pathlib import Path

import numpy as np
from lens_mocks import STAMPS
from population_pools import (
    BATCH_SIZE,
    CALIBRATION_POOLS,
    COLLAPSED_POOLS,
    POOLS,
    REDSHIFTS,
    TEST_POOLS,
    list_fitted_batches,
)
from scipy.interpolate import interp1d
from scipy.optimize import minimize
from scipy.stats import qmc

import halfmode
from halfmode import lensing
from halfmode.inference.grid_posterior import GridPosterior, compute_cdf
from halfmode.lensing.modelling.single_lens import compute_centre_offset, restore_fit_inversion
from halfmode.lensing.population.calibration import CALIBRATION_PATH, BandPowerCalibration, load_default_calibration
from halfmode.lensing.population.eigenmodes import compute_band_edges, compute_band_powers
from halfmode.lensing.population.evaluation import compute_eigenmodes
from halfmode.lensing.population.likelihood import ZERO_EXCESS_INDEX, BandPowerLikelihood, build_grid_axes
from halfmode.lensing.simulation.sampling import ParameterSamples
from halfmode.wdm import INVERSE_MASS_KEY, SURFACE_DENSITY_KEY
from halfmode.wdm.mock_surveys import FittedLenses
from halfmode.wdm.parameter_forecasts import POSTERIOR_POINT_COUNT, compute_profile_significance

COLLAPSED_FRACTION_KEY = "subhalos.collapsed_fraction"
# The node of the line-of-sight abundance at which mocks are simulated.
NOMINAL_LINE_OF_SIGHT_INDEX = 1
SURVEY_COUNT_BY_SIZE = {3: 100, 30: 100, 50: 50, 300: 20, 3000: 5}
# Keys in the cache files of `measure_batch`.
SIGNAL_KEY, RESIDUAL_KEY, NUISANCE_DELTA_CHI2_KEY = "added", "left", "nuisance_gain"


def measure_batch(directory, pool_name, batch_index):
    """Return each valid lens's true signal amplitudes, residual amplitudes and fit diagnostics, cached as JSON."""
    path, simulator = directory / f"{pool_name}.{batch_index}.json", POOLS[pool_name].build_simulator()
    if not path.exists():
        lenses = []
        for index, fit in enumerate(lensing.load_fits(path.with_suffix(".h5")), batch_index * BATCH_SIZE):
            if isinstance(modes := compute_eigenmodes(fit), str):
                continue
            positions = modes.grid + compute_centre_offset(restore_fit_inversion(fit), fit.facts)[:, None, None]
            scene = simulator.scenes([index])[1]
            smooth_deflections = lensing.Lens(scene.smooth_deflectors[0]).deflection(*positions)
            halo_deflections = np.subtract(simulator.lens(index).deflection(*positions), smooth_deflections)
            measurements = {
                SIGNAL_KEY: np.tensordot(modes.weights, halo_deflections, 3).tolist(),
                RESIDUAL_KEY: modes.amplitudes.tolist(),
                NUISANCE_DELTA_CHI2_KEY: modes.nuisance_delta_chi2,
                "galaxy": int(scene.catalogue_indices[0]),
            }
            lenses.append(fit.quality | measurements)
        path.write_text(json.dumps(lenses))
    return json.loads(path.read_text())


def compute_band_statistics(lenses):
    """Compute the signal powers, the residual powers and the mode counts, each (lenses, bands)."""
    signal_powers, residual_powers = (
        np.array([compute_band_powers(np.array(lens[key])) for lens in lenses]) for key in (SIGNAL_KEY, RESIDUAL_KEY)
    )
    mode_counts = np.array([np.diff(compute_band_edges(len(lens[RESIDUAL_KEY]))) for lens in lenses])
    return signal_powers, residual_powers, mode_counts


def fit_calibration(signal_powers, residual_powers, mode_counts):
    """Fit a `BandPowerCalibration` by maximum likelihood."""

    def build_calibration(parameters):
        return BandPowerCalibration(parameters[:4], parameters[4:8], *parameters[8:], len(residual_powers))

    def compute_negative_log_likelihood(parameters):
        calibration = build_calibration(parameters)
        expected_powers = calibration.predict_band_powers(signal_powers, mode_counts)
        return -calibration.compute_log_density(residual_powers, expected_powers).sum()

    initial_parameters = [*[1] * 4, *[0.1] * 4, 1, 0.3, 0.3, 0.2, 0.05, 4]
    bounds = [*[(0.5, 2)] * 4, *[(0, 1)] * 4, (0.1, 2), (0, 2), (0.05, 2), (0.02, 1), (0.01, 0.3), (1, 30)]
    return build_calibration(minimize(compute_negative_log_likelihood, initial_parameters, bounds=bounds).x.round(3))


def write_calibration(directory):
    """Fit the calibration to the training pools, and overwrite the packaged file."""
    lenses_by_pool = {
        pool_name: [
            lens
            for batch_index in range(len(list_fitted_batches(directory, pool_name)))
            for lens in measure_batch(directory, pool_name, batch_index)
        ]
        for pool_name in CALIBRATION_POOLS
    }
    lenses = [lens for pool_lenses in lenses_by_pool.values() for lens in pool_lenses]
    signal_powers, residual_powers, mode_counts = compute_band_statistics(lenses)
    calibration = fit_calibration(signal_powers, residual_powers, mode_counts)
    # Lenses with the same source galaxy have correlated scores for the signal power, which lowers the effective count.
    upper_log_density, lower_log_density = (
        calibration.compute_log_density(
            residual_powers, calibration.predict_band_powers(signal_powers * factor, mode_counts)
        )
        for factor in (1.01, 0.99)
    )
    scores = upper_log_density - lower_log_density
    galaxy_ids = [lens["galaxy"] if lens["galaxy"] >= 0 else -1 - row for row, lens in enumerate(lenses)]
    galaxy_scores = np.bincount(np.unique(galaxy_ids, return_inverse=True)[1], scores)
    effective_lens_count = round(len(lenses) * min(1, (scores**2).sum() / (galaxy_scores**2).sum()))
    calibration = replace(calibration, effective_lens_count=effective_lens_count)
    description = f"From {len(lenses)} synthetic lenses with training galaxies, by benchmarks/population.py"
    contents = {"description": description, "calibration": asdict(calibration)}
    CALIBRATION_PATH.write_text(json.dumps(contents, indent=1, default=np.ndarray.tolist) + "\n")
    print(description, calibration, sep="\n")
    for pool_name, pool_lenses in lenses_by_pool.items():
        signal_powers, residual_powers, mode_counts = compute_band_statistics(pool_lenses)
        power_ratios = residual_powers / calibration.predict_band_powers(signal_powers, mode_counts).power
        leading_power = np.average(residual_powers[:, :2], 1, mode_counts[:, :2])
        delta_chi2 = [lens[NUISANCE_DELTA_CHI2_KEY] for lens in pool_lenses]
        print(
            f"{pool_name}: {len(pool_lenses)} lenses, residual/predicted power {np.median(power_ratios, 0).round(2)}; "
            f"nuisance Δχ² per unit power {np.median(delta_chi2 / np.maximum(leading_power, 1)):.0f}"
        )


def measure_emulator_error(directory, presets):
    """Print the lens count whose statistical error equals the emulator's error, at nine truths for each preset.

    The expected ln L should peak at the truth. If it is higher by g elsewhere, that equals the statistical error of
    1/g lenses, for two parameters. Monte Carlo noise adds to g, so the count is an underestimate.
    """
    fits = islice(lensing.load_fits(directory / "train-jwst-3.1.h5"), 25)
    lenses = [modes for modes in map(compute_eigenmodes, fits) if not isinstance(modes, str)]
    true_cells, repeat_count, rng = list(product((3, 10, 17), repeat=2)), 50, np.random.default_rng(0)
    for preset in presets or ("mass-function", "self-interacting", "halo-slope"):
        config = lensing.load_config(preset)
        axes, lens_means = build_grid_axes(config), []
        cells = np.repeat(true_cells, repeat_count, 0)
        truths = {name: axis[indices] for (name, axis), indices in zip(axes.items(), cells.T, strict=True)}
        for seed, modes in enumerate(lenses):
            likelihood = BandPowerLikelihood.from_eigenmodes(modes, config, REDSHIFTS, seed)
            samples = ParameterSamples(config, 1000 + seed, np.arange(len(cells)), REDSHIFTS | truths)
            expected_powers = modes.predict_band_powers(modes.simulate_signals(config, samples))
            log_ratios = np.array(
                [
                    likelihood.compute_log_ratios(powers).on_grid[ZERO_EXCESS_INDEX, NOMINAL_LINE_OF_SIGHT_INDEX]
                    for powers in load_default_calibration().draw_band_powers(expected_powers, rng)
                ]
            )
            lens_means.append(log_ratios.reshape(len(true_cells), repeat_count, *log_ratios.shape[1:]).mean(1))
        means = np.mean(lens_means, 0)
        deficits = np.array([mean.max() - mean[cell] for mean, cell in zip(means, true_cells, strict=True)])
        print(
            f"{preset}: the error of {1 / deficits.mean():.0f} lenses, and {1 / deficits.max():.0f} at the worst truth"
        )


def infer_batch(directory, pool_name, batch_index):
    """Return the batch's `LensResult`, cached as HDF5."""
    path = directory / f"{pool_name}.{batch_index}.result.h5"
    if not path.exists():
        fits = lensing.load_fits(directory / f"{pool_name}.{batch_index}.h5")
        lensing.infer(POOLS[pool_name].preset, fits, path, threads=1)
    return lensing.load_result(path)


def infer_pool(directory, pool_name):
    """Return the likelihoods of all fitted batches as one result, and each lens's source-galaxy index."""
    batch_count = len(list_fitted_batches(directory, pool_name))
    batches = [infer_batch(directory, pool_name, batch_index) for batch_index in range(batch_count)]
    result = replace(
        batches[0],
        log_ratio=np.concatenate([batch.log_ratio for batch in batches]),
        names=[name for batch in batches for name in batch.names],
        reasons=[reason for batch in batches for reason in batch.reasons],
        known={key: np.concatenate([batch.known[key] for batch in batches]) for key in batches[0].known},
        shared=replace(batches[0].shared, log_ratio=np.concatenate([batch.shared.log_ratio for batch in batches])),
    )
    return result, POOLS[pool_name].build_simulator().scenes(range(len(result.names)))[1].catalogue_indices


def select_survey(result, rows):
    """Return a result of the unflagged lenses at `rows`, which may repeat."""
    return replace(
        result,
        log_ratio=result.log_ratio[rows],
        names=[f"{index}" for index in range(len(rows))],
        reasons=[""] * len(rows),
        known={key: values[rows] for key, values in result.known.items()},
        shared=result.shared.select_rows(rows),
    )


def resample_by_galaxy(rows, galaxy_ids, rng):
    """Bootstrap `rows` in clusters of one source galaxy, so that the spread includes the pool's sampling error."""
    unique_ids = np.unique(galaxy_ids[rows])
    sampled_ids = rng.choice(unique_ids, len(unique_ids))
    return np.concatenate([rows[galaxy_ids[rows] == galaxy_id] for galaxy_id in sampled_ids])


def evaluate_surveys(result, surveys, true_inverse_mass):
    """Return the coverage, the fractions that prefer warm dark matter and are misspecified, and each limit in keV."""
    limits = [halfmode.limit(select_survey(result, rows)) for rows in surveys]
    limits_kev = np.array([limit.lower_limit_kev_95 or limit.prior_limit_kev_95 for limit in limits])
    warm_fraction, misspecified_fraction = np.mean([[limit.prefers_warm, bool(limit.misfit)] for limit in limits], 0)
    return (limits_kev * true_inverse_mass <= 1).mean(), warm_fraction, misspecified_fraction, limits_kev


def measure_limit_coverage(directory, pool_names):
    """Print the limit's coverage on surveys drawn from each test pool."""
    rng = np.random.default_rng(0)
    print("pool, lenses, valid, galaxies, irregularity, χ²")
    print("  size: coverage, prefers warm, misspecified, median and maximum keV | the same, bootstrapped by galaxy")
    default_names = [name for name in TEST_POOLS if list_fitted_batches(directory, name) and name != "fixed-density"]
    for pool_name in pool_names or default_names:
        result, galaxy_ids = infer_pool(directory, pool_name)
        valid_rows = np.flatnonzero(~result.flagged)
        irregularity, chi2 = (np.median(result.known[key][valid_rows]) for key in ("irregularity", "chi2"))
        print(f"{pool_name} {len(result.names)} {len(valid_rows)} {len(set(galaxy_ids))} {irregularity:.2f} {chi2:.2f}")
        for size, survey_count in SURVEY_COUNT_BY_SIZE.items() if "-" not in pool_name else [(30, 50)]:
            cells = []
            bootstrapped_pools = [resample_by_galaxy(valid_rows, galaxy_ids, rng) for _ in range(survey_count)]
            for pools in ([valid_rows] * survey_count, bootstrapped_pools):
                surveys = [rng.choice(rows, size) for rows in pools]
                *fractions, limits_kev = evaluate_surveys(result, surveys, TEST_POOLS[pool_name].inverse_particle_mass)
                values = *fractions, np.median(limits_kev), limits_kev.max()
                cells.append("{:4.0%} {:4.0%} {:4.0%} {:5.2f} {:5.2f}".format(*values))
            print(f"  {size:5}:", " | ".join(cells))


def measure_information_gain(directory):
    """Print the mean ln of posterior over prior at the true 1/M. A flagged lens contributes 0."""
    result, galaxy_ids = infer_pool(directory, "fixed-density")
    truths = TEST_POOLS["fixed-density"].build_simulator().draws(range(len(galaxy_ids)))
    grid = result.axes[INVERSE_MASS_KEY]
    log_ratios = interp1d(result.axes[SURFACE_DENSITY_KEY], result.log_ratio, axis=1)(truths[SURFACE_DENSITY_KEY][0])
    log_ratios -= np.log(np.trapezoid(np.exp(log_ratios), grid) / np.ptp(grid))[:, None]
    gains = np.array(
        [np.interp(truth, grid, row) for truth, row in zip(truths[INVERSE_MASS_KEY], log_ratios, strict=True)]
    )
    rng, rows = np.random.default_rng(0), np.arange(len(gains))
    error = np.std([gains[resample_by_galaxy(rows, galaxy_ids, rng)].mean() for _ in range(500)])
    print(f"{gains.mean():.3f} ± {error:.3f} nats for each of {len(gains)} lenses")


def estimate_collapsed_fraction(systematics, axes):
    """Return the 68% interval of the collapsed fraction, and its significance against 0. Both priors are uniform."""
    weight = systematics.compute_weight(len(systematics.log_ratio))
    log_likelihood = systematics.marginalise(weight * systematics.log_ratio.sum(0))
    posterior = GridPosterior(axes, log_likelihood).refine(POSTERIOR_POINT_COUNT)
    grid, density = posterior.axes[COLLAPSED_FRACTION_KEY], posterior.compute_marginal(COLLAPSED_FRACTION_KEY)
    return np.interp([0.16, 0.84], compute_cdf(grid, density), grid), compute_profile_significance(density)


def measure_collapsed_coverage(directory):
    """Print the collapsed fraction's coverage on surveys of 100 fitted lenses, bootstrapped by galaxy."""
    rng = np.random.default_rng(0)
    for pool_name, pool in COLLAPSED_POOLS.items():
        (result, galaxy_ids), truth = infer_pool(directory, pool_name), pool.overrides[COLLAPSED_FRACTION_KEY]
        valid_rows = np.flatnonzero(~result.flagged)
        (low, high), significance = estimate_collapsed_fraction(result.shared.select_rows(valid_rows), result.axes)
        print(
            f"{pool_name}: all {len(valid_rows)} give {low:.2f} to {high:.2f}, {significance:.1f}σ from 0; "
            f"{result.combined[SURFACE_DENSITY_KEY]}"
        )
        surveys = [rng.choice(resample_by_galaxy(valid_rows, galaxy_ids, rng), 100) for _ in range(100)]
        estimates = [estimate_collapsed_fraction(result.shared.select_rows(rows), result.axes) for rows in surveys]
        intervals, sigmas = map(np.array, zip(*estimates, strict=True))
        coverage = ((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])).mean()
        print(f"  of 100: coverage {coverage:.0%}, median {np.median(sigmas):.1f}σ, {(sigmas > 3).mean():.0%} above 3σ")


def measure_collapsed_mock_coverage():
    """Print that coverage on independent surveys of 100 mock lenses, as in `forecast`, with truths from the prior."""
    config = lensing.load_config("self-interacting", {"galaxies.split": "test", "galaxies.procedural_share": 0})
    lenses, is_covered = FittedLenses(config, STAMPS, 24, 0.5, 0, 1), []
    # Truths are stratified, since weak data cover a truth near the prior's centre and miss one near its edge.
    for index, unit_point in enumerate(qmc.LatinHypercube(2, rng=0).random(100)):
        truths = {
            name: axis[0] + fraction * np.ptp(axis)
            for (name, axis), fraction in zip(lenses.axes.items(), unit_point, strict=True)
        }
        systematics, _ = lenses.simulate_likelihoods(range(100 * index, 100 * index + 100), truths)
        (low, high), _ = estimate_collapsed_fraction(systematics, lenses.axes)
        is_covered.append(low <= truths[COLLAPSED_FRACTION_KEY] <= high)
    print(f"68% intervals cover {np.mean(is_covered):.0%} ± {np.std(is_covered) / len(is_covered) ** 0.5:.0%}")


def main():
    command, directory, names = sys.argv[1], Path("".join(sys.argv[2:3])), sys.argv[3:]
    halfmode.show_progress()
    match command:
        case "fit":
            for pool_name in names:
                for batch_index in range(-(-POOLS[pool_name].lens_count // BATCH_SIZE)):
                    POOLS[pool_name].fit_batch(directory, pool_name, batch_index)
        case "calibrate":
            write_calibration(directory)
        case "smoothing":
            measure_emulator_error(directory, names)
        case "test":
            measure_limit_coverage(directory, names)
        case "nats":
            measure_information_gain(directory)
        case "collapsed":
            measure_collapsed_coverage(directory)
        case "collapsed-mocks":
            measure_collapsed_mock_coverage()
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
