"""Validate the outputs of `lens fit` with other programs.

python benchmarks/fit_outputs.py photometry DIRECTORY        photutils on the FITS files of synthetic lenses
python benchmarks/fit_outputs.py export FITS.h5              lenstronomy's rendering of each exported model
python benchmarks/fit_outputs.py laplace FITS.h5 NAME...     the Laplace approximation against emcee
python benchmarks/fit_outputs.py report FITS.h5 DIRECTORY    the time and memory of a survey's report
"""

import argparse
import resource
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS
from lens_mocks import TELESCOPES, build_simulator

from halfmode import lensing
from halfmode.lensing.modelling.mass import SMOOTH_PARAMETERS
from halfmode.lensing.modelling.optimiser import LinearisedModel
from halfmode.lensing.modelling.single_lens import restore_fit_inversion
from halfmode.report.fit_pages import get_page_directory, write_fits_report


def measure_aperture(image, header, centre, radius):
    """Return the AB magnitude within `radius` arcsec of `centre` (x, y), from the header's WCS "A" and zero point."""
    from photutils.aperture import CircularAperture, aperture_photometry

    aperture = CircularAperture(WCS(header, key="A").wcs_world2pix([centre], 0), radius / header["PIXSCALE"])
    flux = aperture_photometry(image, aperture, mask=np.isnan(image))["aperture_sum"][0]
    return header["MAGZERO"] - 2.5 * np.log10(flux)


def compare_fits_file(path, simulator, index):
    """Return the errors of the magnitudes of the source, and of the arcs and the lens light within 2 θ_E."""
    truth = {name: values[0] for name, values in simulator.draws([index]).values.items()}
    centre, radius = (truth["lens.center_x"], truth["lens.center_y"]), 2 * truth["lens.theta_E"]
    with fits.open(path) as hdus:
        header, side = hdus["SOURCE"].header, len(hdus["SOURCE"].data)
        source_centre = WCS(header, key="A").wcs_pix2world([[(side - 1) / 2] * 2], 0)[0]
        magnitude = measure_aperture(hdus["SOURCE"].data, header, source_centre, side * header["PIXSCALE"] / np.sqrt(2))
        errors = {"SOURCE": magnitude - truth["source.magnitude"]}
        for name, other_galaxy in (("ARCS", "lens_light"), ("LENS_LIGHT", "source")):
            true_image = simulator.run([index], {f"{other_galaxy}.magnitude": 40}, noise=False).images[0]
            header, true_header = hdus[name].header, hdus[name].header.copy()
            for axis in (1, 2):
                true_header[f"CRPIX{axis}A"] -= header[f"LTV{axis}"]
            expected = measure_aperture(true_image, true_header, centre, radius)
            errors[name] = measure_aperture(hdus[name].data, header, centre, radius) - expected
    return errors


def compute_true_quantities(simulator, index):
    """Return the derived quantities that the simulator's parameters give directly."""
    truth = {name: values[0] for name, values in simulator.draws([index]).values.items()}
    ellipticity = np.hypot(truth["lens.e1"], truth["lens.e2"])
    return {
        "axis_ratio": (1 - ellipticity) / (1 + ellipticity),
        "source_magnitude": truth["source.magnitude"],
        "source_half_light_radius": truth["source.R_half"],
        "lens_magnitude": truth["lens_light.magnitude"],
    }


def run_photometry(options):
    """Compare aperture photometry and derived quantities with the truth, for lenses with real test galaxies."""
    errors, pulls = {}, {}
    for seed, telescope in enumerate(TELESCOPES, 700):
        simulator = build_simulator(telescope, "test", seed)
        results = lensing.fit(
            simulator.observations(range(options.n)), options.directory / f"{telescope}.h5", threads=1
        )
        for index, fit in enumerate(results):
            if not fit.good:
                continue
            fit.to_fits(path := options.directory / f"{telescope}-{index}.fits", overwrite=True)
            for name, error in compare_fits_file(path, simulator, index).items():
                errors.setdefault(name, []).append(error)
            for name, expected in compute_true_quantities(simulator, index).items():
                if estimate := fit.derived[name]:
                    errors.setdefault(name, []).append(estimate.mean - expected)
                    pulls.setdefault(name, []).append((estimate.mean - expected) / estimate.std)
    print(f"{'':26}lenses  median error  median |error|  within 1σ")
    for name, values in errors.items():
        coverage = f"{np.mean(np.abs(pulls[name]) < 1):11.0%}" if name in pulls else ""
        print(f"{name:26}{len(values):6}{np.median(values):+14.3f}{np.median(np.abs(values)):16.3f}{coverage}")


def run_export(options):
    """Print the largest difference between each model image and lenstronomy's rendering, over the image's peak."""
    from lenstronomy.Util.class_creator import create_image_model

    differences = []
    for fit in lensing.load_fits(options.path):
        if fit.parameters:
            export = fit.to_lenstronomy_model("pixel" if fit.facts.wcs is None else "sky")
            model = create_image_model(*(export[f"kwargs_{key}"] for key in ("data", "psf", "numerics", "model")))
            row_count, column_count = fit.images["model"].shape
            difference = abs(model.image(**export["kwargs_params"])[:row_count, :column_count] - fit.images["model"])
            differences.append(np.nanmax(difference) / np.nanmax(fit.images["model"]))
    print(f"{len(differences)} lenses: median {np.median(differences):.2%}, largest {max(differences):.2%}")


def sample_mass_posterior(model, covariance, evaluation_count):
    """Sample the non-linear posterior of the mass, with the source marginalised under its fitted prior."""
    import emcee
    from scipy.stats import multivariate_t

    mass, rng, walker_count = model.inversion.mass, np.random.default_rng(0), 2 * len(covariance) + 2
    centre = mass.parameters + model.compute_step(0)
    proposal = multivariate_t(centre, 1.2 * covariance, df=10, seed=rng)

    def draw_proposals(positions, _):
        proposals = proposal.rvs(len(positions))
        return proposals, proposal.logpdf(positions) - proposal.logpdf(proposals)

    def compute_log_posterior(parameters):
        return model.solve_for_mass(mass.apply_step(parameters - mass.parameters)).log_evidence

    moves = [(emcee.moves.MHMove(draw_proposals), 0.7), (emcee.moves.DEMove(), 0.3)]
    sampler = emcee.EnsembleSampler(walker_count, len(centre), compute_log_posterior, moves=moves)
    initial = emcee.State(proposal.rvs(walker_count), random_state=np.random.RandomState(0).get_state())
    sampler.run_mcmc(initial, evaluation_count // walker_count)
    chain = sampler.get_chain(discard=sampler.iteration // 4)
    return chain.reshape(-1, len(centre)), sampler.acceptance_fraction.mean()


def run_laplace(options):
    """Compare emcee with the Laplace approximation of the same posterior, and with the reported errors."""
    results = lensing.load_fits(options.path)
    for name in options.names:
        fit = results[name]
        model = LinearisedModel(restore_fit_inversion(fit))
        covariance = np.linalg.inv(model.precision)
        samples, acceptance = sample_mass_posterior(model, covariance, options.n)
        ratios = samples.std(0) / np.sqrt(covariance.diagonal())
        names, mean_shifts = SMOOTH_PARAMETERS[:8], samples.mean(0) - model.inversion.mass.parameters
        reported = np.array([(fit.smooth_parameters or fit.parameters)[name].std for name in names])
        print(
            f"{name}: acceptance {acceptance:.0%}; sampled σ / Laplace σ: θ_E {ratios[0]:.2f}, γ {ratios[1]:.2f}, "
            f"all {ratios.min():.2f} to {ratios.max():.2f}; sampled σ / reported σ at most "
            f"{(samples.std(0)[:8] / reported).max():.2f}; shift at most {abs(mean_shifts[:8] / reported).max():.2f} σ"
        )


def run_report(options):
    """Write the report of a survey that repeats the stored lenses, printing the peak memory as it grows."""
    stored = lensing.load_fits(options.path)

    class RepeatedFits(lensing.LensFits):
        def __getitem__(self, index):
            if index % (options.n // 4) == 0:
                print(f"lens {index}: peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB")
            return replace(stored[index % len(stored)], name=self.summaries[index].name)

    summaries = [stored.summaries[index % len(stored)] for index in range(options.n)]
    summaries = [replace(summary, name=f"{summary.name} #{index}") for index, summary in enumerate(summaries)]
    start_time, path = time.process_time(), options.directory / "survey.html"
    write_fits_report(RepeatedFits(stored.path, summaries), path, overwrite=True)
    directory_size = sum(file.stat().st_size for file in get_page_directory(path).iterdir())
    print(
        f"{time.process_time() - start_time:.0f} CPU-seconds; the index is {path.stat().st_size / 1e3:.0f} kB, "
        f"and each lens {directory_size / options.n / 1e3:.0f} kB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for run_command, paths, default_count in [
        (run_photometry, ["directory"], 8),
        (run_export, ["path"], None),
        (run_laplace, ["path"], 4000),
        (run_report, ["path", "directory"], 2000),
    ]:
        command = commands.add_parser(run_command.__name__.removeprefix("run_"), help=run_command.__doc__)
        command.set_defaults(run_command=run_command)
        for name in paths:
            command.add_argument(name, type=Path)
        if run_command is run_laplace:
            command.add_argument("names", nargs="+")
        if default_count:
            command.add_argument("-n", type=int, default=default_count, help="Lenses, or likelihood evaluations.")
    options = parser.parse_args()
    options.run_command(options)


if __name__ == "__main__":
    main()
