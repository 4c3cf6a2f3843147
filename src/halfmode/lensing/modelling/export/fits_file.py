"""One FITS file for a lens fit. Each extension's header suffices for photometry and astrometry."""

import numpy as np
from astropy.io import fits
from astropy.table import Table

from halfmode.imaging.fits_io import build_fits_header
from halfmode.imaging.observation import NANOJANSKY_AB_MAGNITUDE
from halfmode.lensing.modelling.export.table import build_candidate_table, build_estimate_table, to_fits_table
from halfmode.lensing.modelling.export.text import to_printable_ascii
from halfmode.lensing.modelling.results import LensFit, ObservationMetadata
from halfmode.lensing.modelling.sky_frame import SkyFrame
from halfmode.runtime.outputs import StrPath, write_atomically

FIT_FILE_TYPE = "lens fit"
_FLUX_IMAGE_NAMES = "data", "noise", "lens_light", "arcs", "unlensed", "model", "source"
_IMAGE_NAMES_WITH_SKY = "data", "lens_light", "model"
_CURVE_NAMES = "critical_curve", "caustic"


def write_fits_file(fit: LensFit, path: StrPath, overwrite: bool) -> None:
    """Write the images of `fit` as image extensions, and its parameters, curves and candidates as tables."""
    cards = {"OBJECT": fit.name, "GOOD": fit.good, "STATUS": str(fit.status), "ZLENS": fit.facts.z_lens}
    cards |= {"ZSOURCE": fit.facts.z_source, "NSUBHALO": len(fit.perturbers) - len(fit.satellites)}
    header = build_fits_header(FIT_FILE_TYPE, {key: value for key, value in cards.items() if value is not None})
    header["REASON"] = to_printable_ascii(fit.reason)
    hdus, frame = fits.HDUList([fits.PrimaryHDU(header=header)]), SkyFrame.from_metadata(fit.facts)
    for name, image in fit.images.items():
        if image.ndim == 2 and name not in _CURVE_NAMES:
            hdus.append(_build_source_hdu(fit, frame) if name == "source" else _build_image_hdu(fit, name))
    tables = {"parameters": build_estimate_table(fit, fit.parameters)}
    if fit.smooth_parameters:
        tables["smooth_parameters"] = build_estimate_table(fit, fit.smooth_parameters)
    tables["derived"] = build_estimate_table(fit, {"magnification": fit.magnification, **fit.derived})
    tables |= {name: _build_curve_table(fit.images[name], frame) for name in _CURVE_NAMES if name in fit.images}
    if fit.candidates:
        tables["candidates"] = build_candidate_table(fit)
    hdus.extend(fits.BinTableHDU(to_fits_table(table), name=name) for name, table in tables.items())
    with write_atomically(path, overwrite) as temporary_path:
        hdus.writeto(temporary_path)


def _build_flux_cards(metadata: ObservationMetadata) -> dict[str, object]:
    unit = "nJy" if metadata.zero_point == NANOJANSKY_AB_MAGNITUDE else metadata.unit
    cards = {
        "BUNIT": unit and to_printable_ascii(unit),
        "MAGZERO": metadata.zero_point,
        "FILTER": metadata.filter and to_printable_ascii(metadata.filter),
        "INSTRUME": metadata.instrument and to_printable_ascii(metadata.instrument),
        "EXPTIME": metadata.exposure,
    }
    return {key: value for key, value in cards.items() if value is not None}


def _build_offset_wcs(first_pixel_position: np.ndarray, pixel_scale: float) -> dict[str, object]:
    """Return the cards of the alternate WCS "A": the x and y of the fit's parameters, in arcsec."""
    cards: dict[str, object] = {"WCSNAMEA": "fit coordinates"}
    for axis, (name, value) in enumerate(zip("XY", first_pixel_position.tolist(), strict=True), 1):
        values = {"CTYPE": name, "CUNIT": "arcsec", "CRPIX": 1.0, "CRVAL": value, "CDELT": pixel_scale}
        cards |= {f"{keyword}{axis}A": card for keyword, card in values.items()}
    return cards


def _build_image_hdu(fit: LensFit, name: str) -> fits.ImageHDU:
    metadata, image = fit.facts, fit.images[name]
    header, (column, row) = fits.Header.fromstring(metadata.wcs or ""), metadata.origin
    header.update({"PIXSCALE": metadata.pixel_scale, "LTV1": -column, "LTV2": -row})
    header.update(_build_offset_wcs(metadata.first_pixel_position, metadata.pixel_scale or 1.0))
    if name in _FLUX_IMAGE_NAMES:
        header.update(_build_flux_cards(metadata))
    if name in _IMAGE_NAMES_WITH_SKY and metadata.sky_level is not None:
        header["SKYLEVEL"] = metadata.sky_level, "fitted constant included in each pixel"
    if name in ("least_mass", "least_m200"):
        header["BUNIT"] = "solMass"
    return fits.ImageHDU(image.astype(np.uint8 if image.dtype == bool else np.float32), header, name)


def _build_source_hdu(fit: LensFit, frame: SkyFrame | None) -> fits.ImageHDU:
    """Convert the source from flux per pixel of the data to flux per pixel of its own, so that it sums correctly."""
    (x_min, x_max, y_min, _), source = fit.images["source_extent"].tolist(), fit.images["source"]
    pixel_scale = (x_max - x_min) / len(source)
    first_pixel_position = np.array([x_min, y_min]) + pixel_scale / 2
    header = fits.Header({"PIXSCALE": pixel_scale, "X0": first_pixel_position[0], "Y0": first_pixel_position[1]})
    if frame is not None:
        header.update(RADESYS="ICRS", CTYPE1="RA---TAN", CTYPE2="DEC--TAN", CRVAL1=frame.ra, CRVAL2=frame.dec)
        header["CRPIX1"], header["CRPIX2"] = 1 - first_pixel_position / pixel_scale
        for (row, column), value in np.ndenumerate(frame.jacobian * pixel_scale / 3600):
            header[f"CD{row + 1}_{column + 1}"] = value
    header.update(_build_offset_wcs(first_pixel_position, pixel_scale) | _build_flux_cards(fit.facts))
    area_ratio = (pixel_scale / (fit.facts.pixel_scale or 1.0)) ** 2
    return fits.ImageHDU((source * area_ratio).astype(np.float32), header, "source")


def _build_curve_table(positions: np.ndarray, frame: SkyFrame | None) -> Table:
    table = Table(positions.T, names=("x", "y"), units=("arcsec", "arcsec"))
    if frame is not None:
        table["ra"], table["dec"] = frame.to_sky_coordinates(positions)
        table["ra"].unit = table["dec"].unit = "deg"
    return table
