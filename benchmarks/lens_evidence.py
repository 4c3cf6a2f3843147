"""Compare the CPU time of one evidence evaluation with PyAutoLens's pixelised likelihood. Requires `autolens`.

Both use the same SLACS lens, pixels, mass model, rays per pixel, PSF core and number of source elements. PyAutoLens
uses the faster of its two CPU implementations, and no positivity constraint on the source, which would be slower.
"""

import time

import autolens as al
from astropy.io import fits
from real_lenses import LENS_DIRECTORY, read_csv_rows
from timing import measure_min_time, start_table

from halfmode import lensing
from halfmode.lensing.modelling.imaging_operator import _compute_core_half_width
from halfmode.lensing.modelling.inversion import Inversion
from halfmode.lensing.modelling.single_lens import restore_fit_inversion

PIXEL_SCALE = 0.05


def measure_halfmode_seconds(inversion):
    operator, mass, source = inversion.operator, inversion.mass, inversion.source
    return measure_min_time(
        lambda: (
            Inversion.from_model(
                operator, mass, source, mass.shoot_rays(operator.ray_positions), inversion
            ).log_evidence
        ),
        5,
        time.process_time,
    )


def measure_autolens_seconds(paths, fit, inversion):
    image, noise, psf = (fits.getdata(path).astype(float) for path in paths)
    margin = len(psf) // 2 - _compute_core_half_width(inversion.operator.imaging_data.psf)
    core = psf[margin : len(psf) - margin, margin : len(psf) - margin]
    image, noise, core = (al.Array2D.no_mask(values, PIXEL_SCALE) for values in (image, noise, core / core.sum()))
    mask = al.Mask2D.circular(
        shape_native=image.shape_native, pixel_scales=PIXEL_SCALE, radius=inversion.operator.radius
    )
    data = al.Imaging(image, noise, al.Convolver(kernel=core)).apply_mask(mask)
    data = data.apply_over_sampling(over_sample_size_lp=1, over_sample_size_pixelization=2)
    parameters = {name: value.mean for name, value in fit.parameters.items()}
    mesh_size = round(len(inversion.source) ** 0.5)
    source = al.Pixelization(al.mesh.RectangularUniform((mesh_size, mesh_size)), al.reg.Constant(1.0))
    mass = al.mp.PowerLaw(
        ell_comps=(parameters["e2"], parameters["e1"]), einstein_radius=parameters["theta_E"], slope=parameters["gamma"]
    )
    galaxies = [al.Galaxy(0.2, mass=mass), al.Galaxy(0.6, pixelization=source)]
    settings = al.Settings(use_positive_only_solver=False)
    return min(
        measure_min_time(
            lambda: al.FitImaging(dataset, al.Tracer(galaxies), settings=settings).log_evidence, 2, time.process_time
        )
        for dataset in (data, data.apply_sparse_operator_cpu())
    )


if __name__ == "__main__":
    print_row = start_table("Lens", "Source elements", "PyAutoLens", "Ours", "Ratio")
    for lens in read_csv_rows(LENS_DIRECTORY / "slacs42" / "lenses.csv")[:19:6]:
        paths = [LENS_DIRECTORY / "slacs42" / lens[name] for name in ("image", "noise", "psf")]
        (fit,) = lensing.fit(
            paths[0], overrides={"noise": paths[1], "psf": paths[2], "pixel_scale": PIXEL_SCALE}, threads=1
        )
        if not fit.state:
            continue
        inversion = restore_fit_inversion(fit)
        autolens_seconds, halfmode_seconds = (
            measure_autolens_seconds(paths, fit, inversion),
            measure_halfmode_seconds(inversion),
        )
        print_row(
            lens["name"],
            len(inversion.source),
            f"{1e3 * autolens_seconds:.0f} ms",
            f"{1e3 * halfmode_seconds:.1f} ms",
            f"{autolens_seconds / halfmode_seconds:.1f}",
        )
