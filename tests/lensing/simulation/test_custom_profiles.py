import numpy as np
import pytest
from lenstronomy.LensModel.lens_model import LensModel

from halfmode import InputError
from halfmode.lensing import Simulator, register_profile, to_lenstronomy


def test_registered_nfw_matches_built_in_images_and_exports_to_lenstronomy():
    register_profile("my_nfw", lambda x: 1 / (x * (1 + x) ** 2))
    overrides = {
        "subhalos.count": 30,
        "subhalos.mass_min": 1e8,
        "line_of_sight.profile": "nfw",
        "line_of_sight.mass_min": 1e9,
    }
    registered, built_in = (
        Simulator("zhang2022-nfw", overrides=overrides | {"subhalos.profile": name}) for name in ("my_nfw", "nfw")
    )
    actual, expected = (simulator.run(range(4), noise=False).images for simulator in (registered, built_in))
    halo_free = built_in.run(range(4), noise=False, halos=False).images
    assert abs(actual - expected).max() < 3e-3 * abs(halo_free - expected).max()
    lens = Simulator("zhang2022-nfw", overrides={"subhalos.count": 2, "subhalos.profile": "my_nfw"}).lens(0)
    models, kwargs = to_lenstronomy(lens)
    assert len(lens.halos) == 2
    np.testing.assert_allclose(lens.deflection(1.0, 2.0), LensModel(models).alpha(1.0, 2.0, kwargs), atol=3e-6)


@pytest.mark.parametrize(
    ("name", "density", "message"),
    [
        ("nfw", np.ones_like, "built-in"),
        ("bad", lambda x: 1 - x, "non-negative"),
        ("shell", lambda x: (x > 1) & (x < 1.1), "too sharply"),
    ],
)
def test_register_profile_rejects_invalid_profiles(name, density, message):
    with pytest.raises(InputError, match=message):
        register_profile(name, density)
