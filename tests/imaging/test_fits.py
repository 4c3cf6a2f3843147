import numpy as np
import pytest
from astropy.io import fits
from hypothesis import given
from hypothesis import strategies as st

from halfmode import InputError
from halfmode.imaging.fits_io import read_image, write_image

PIXELS = np.arange(600.0).reshape(20, 30) / 4
SCALE_CARDS = {"PIXSCALE": 0.05}


def build_scaled_integer_hdus():
    hdu = fits.PrimaryHDU(PIXELS.copy(), fits.Header(SCALE_CARDS))
    hdu.scale("int16", bscale=0.25, bzero=10)
    return [hdu]


HDU_BUILDERS = {
    "f4.fits": lambda: [fits.PrimaryHDU(PIXELS.astype(">f4"), fits.Header(SCALE_CARDS))],
    "gzipped.fits.gz": lambda: [fits.PrimaryHDU(PIXELS, fits.Header(SCALE_CARDS))],
    "scaled.fits": build_scaled_integer_hdus,
    "axes.fits": lambda: [
        fits.PrimaryHDU(PIXELS[None, None], fits.Header({"CDELT1": -0.05 / 3600, "CDELT2": 0.05 / 3600}))
    ],
    "extension.fits": lambda: [
        fits.PrimaryHDU(header=fits.Header(SCALE_CARDS)),
        fits.ImageHDU(PIXELS * 0, name="WHT"),
        fits.ImageHDU(PIXELS, name="SCI"),
    ],
    "tiled.fits.fz": lambda: [
        fits.PrimaryHDU(),
        fits.CompImageHDU(PIXELS, fits.Header(SCALE_CARDS), compression_type="GZIP_1", quantize_level=0),
    ],
    "rotated.fits": lambda: [
        fits.PrimaryHDU(
            PIXELS,
            fits.Header({"CD1_1": 0.03 / 3600, "CD1_2": 0.04 / 3600, "CD2_1": 0.04 / 3600, "CD2_2": -0.03 / 3600}),
        )
    ],
    "identity.fits": lambda: [fits.PrimaryHDU(PIXELS, fits.Header({"CDELT1": 1.0, "CDELT2": 1.0} | SCALE_CARDS))],
}


@pytest.mark.parametrize("name", HDU_BUILDERS)
def test_pixels_and_scale_are_independent_of_fits_encoding(tmp_path, name):
    fits.HDUList(HDU_BUILDERS[name]()).writeto(tmp_path / name)
    image = read_image(tmp_path / name)
    np.testing.assert_array_equal(image.pixels, PIXELS)
    assert image.pixels.dtype == np.float32
    assert image.pixel_scale == pytest.approx(0.05)


def test_selector_picks_one_extension_and_ambiguity_is_rejected(tmp_path):
    np.savez(tmp_path / "a.npz", image=PIXELS, psf=PIXELS[:3])
    fits.HDUList(HDU_BUILDERS["extension.fits"]()).writeto(tmp_path / "a.fits")
    assert read_image(f"{tmp_path}/a.npz[psf]").pixels.shape == (3, 30)
    assert not read_image(f"{tmp_path}/a.fits[WHT]").pixels.any()
    np.savez(tmp_path / "b.npz", first=PIXELS, second=PIXELS)
    with pytest.raises(InputError, match="holds 2 images; name one of first, second"):
        read_image(tmp_path / "b.npz")


@pytest.mark.parametrize(
    "name",
    ["html.fits", "truncated.fits", "truncated.fits.gz", "html.npy", "truncated.npy", "objects.npy", "missing.fits"],
)
def test_read_error_names_the_invalid_file(tmp_path, name):
    path = tmp_path / name
    if name.startswith("html"):
        path.write_text("<html>Please log in</html>")
    elif name.startswith("objects"):
        np.save(path, np.array([[{}, {}]] * 2))
    elif name.startswith("truncated"):
        (np.save if name.endswith("npy") else fits.writeto)(path, np.random.default_rng(0).random((90, 90)))
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=name):
        read_image(path)


def test_oversized_image_is_rejected_before_reading(tmp_path):
    header = fits.Header({"SIMPLE": True, "BITPIX": -32, "NAXIS": 2, "NAXIS1": 10**6, "NAXIS2": 10**6})
    (tmp_path / "huge.fits").write_text(header.tostring())
    with pytest.raises(InputError, match="past the limit"):
        read_image(tmp_path / "huge.fits")


@given(st.lists(st.tuples(st.integers(0, 640), st.sampled_from(b"019 -=T'A\x00\xff")), min_size=1, max_size=4))
def test_corrupt_header_reads_or_raises_error_naming_the_file(tmp_path_factory, corruptions):
    path = tmp_path_factory.getbasetemp() / "fuzzed.fits"
    fits.HDUList(HDU_BUILDERS["axes.fits"]()).writeto(path, overwrite=True)
    data = bytearray(original_data := path.read_bytes())
    for offset, byte in corruptions:
        data[offset] = byte
    path.write_bytes(data)
    try:
        image = read_image(path)
        # A value may change only if a card that determines it was corrupted.
        keywords = {original_data[offset // 80 * 80 :][:5] for offset, _ in corruptions}
        if not keywords & {b"BITPI", b"NAXIS"}:
            np.testing.assert_array_equal(image.pixels, PIXELS)
        if b"CDELT" not in keywords:
            assert image.pixel_scale == pytest.approx(0.05)
    except InputError as error:
        assert "fuzzed.fits" in str(error)


def test_write_image_escapes_header_text_and_does_not_overwrite(tmp_path):
    write_image(tmp_path / "a.fits", PIXELS, "test", {"OBJECT": "Å\nEND"})
    assert fits.getval(tmp_path / "a.fits", "OBJECT") == r"\xc5\nEND"
    with pytest.raises(FileExistsError):
        write_image(tmp_path / "a.fits", PIXELS * 0, "test", {})
    assert [path.name for path in tmp_path.iterdir()] == ["a.fits"]
