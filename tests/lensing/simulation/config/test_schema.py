import tomllib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from halfmode import InputError, init
from halfmode.lensing import LensConfig, Simulator, load_config
from halfmode.lensing.simulation.config import PRESET_DIRECTORY, get_inferred_priors
from halfmode.runtime.settings import format_toml

PRESET_NAMES = sorted(path.stem for path in PRESET_DIRECTORY.glob("*.toml"))


@pytest.mark.parametrize("name", PRESET_NAMES)
def test_init_output_loads_as_the_preset(tmp_path, name):
    (tmp_path / "copy.toml").write_bytes(b"\xef\xbb\xbf" + init(name).replace("\n", "\r\n").encode())
    config = load_config(name)
    assert load_config(tmp_path / "copy.toml") == config
    assert LensConfig.parse(tomllib.loads(format_toml(config.to_dict()))).to_dict() == config.to_dict()


def test_file_overrides_preset_per_key_ignoring_case(tmp_path):
    (tmp_path / "c.toml").write_text(
        'preset = "slacs"\n[LENS]\ntheta_e = {log_uniform = [1, 2]}\n[instrument]\npsf_file = "p.fits"'
    )
    config = load_config(tmp_path / "c.toml")
    assert config.lens.theta_E.log_uniform == (1, 2)
    assert config.lens.e1 == load_config("slacs").lens.e1
    assert config.instrument.psf_file == tmp_path / "p.fits"


@pytest.mark.parametrize(("z_lens", "z_source"), [(1, 0.5), (0.5, 0.5), (-0.5, 1)])
def test_invalid_geometry_error_names_both_redshifts(z_lens, z_source):
    with pytest.raises(InputError, match=f"z_lens is {float(z_lens)} and z_source is {float(z_source)}"):
        load_config("zhang2022", {"z_lens": z_lens, "z_source": z_source})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"subhalos.concentraton_factor": 2}, "did you mean 'concentration_factor'"),
        ({"gama": 2}, "did you mean 'gamma'"),
        ({"gamma": 3.5}, "gamma: 3.5 is outside"),
        ({"gamma": float("nan")}, "gamma: nan is outside"),
        ({"gamma": "2,2"}, "neither a number nor a prior"),
        ({"gamma": {"uniform": [2, 1.5]}}, "increasing order"),
        ({"gamma": {"normal": [2, 0.1]}}, "must be set together"),
        ({"subhalos.mass_min": 1e11}, "above mass_max"),
        ({"subhalos.count": 10**7}, "outside the allowed range"),
        ({"instrument.pixels": 2000, "accuracy.supersampling": 8}, "past the limit"),
        ({"instrument.name": "hst-acs"}, "did you mean 'hst-acs-f814w'"),
        ({"infer": ["lens.theta"]}, "did you mean 'lens.theta_E'"),
        ({"training.recipe": "papers"}, "did you mean 'paper'"),
    ],
)
def test_invalid_setting_is_named_in_error(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config("zhang2022", overrides)


def test_choices_ignore_case_and_empty_file_is_rejected(tmp_path):
    subhalos = load_config("zhang2022", {"subhalos.profile": "NFW", "subhalos.placement": "Field"}).subhalos
    assert (subhalos.profile, subhalos.placement) == ("nfw", "field")
    (tmp_path / "c.toml").write_text("# nothing\n")
    with pytest.raises(InputError, match="is empty"):
        load_config(tmp_path / "c.toml")


def test_excessive_halo_count_is_rejected_before_sampling():
    with pytest.raises(InputError, match="past the limit of 200,000"):
        Simulator("mass-function", overrides={"subhalos.mass_min": 1e4, "subhalos.log10_surface_density": 1}).run([0])


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        ({"uniform": [1, 3]}, stats.uniform(1, 2)),
        ({"log_uniform": [0.5, 4]}, stats.loguniform(0.5, 4)),
        ({"normal": [1, 0.5], "within": [0.5, 3]}, stats.truncnorm(-1, 4, 1, 0.5)),
        ({"normal": [2, 1e20], "within": [1, 3]}, stats.uniform(1, 2)),
    ],
)
def test_samples_follow_prior_and_are_independent_of_other_keys(prior, expected):
    samples = Simulator("zhang2022", overrides={"lens.theta_E": prior}).draws(range(5000))
    assert stats.kstest(samples["lens.theta_E"], expected.cdf).pvalue > 0.01
    assert abs(np.corrcoef(samples["lens.theta_E"], samples["gamma"])[0, 1]) < 0.05
    np.testing.assert_array_equal(samples["gamma"], Simulator("zhang2022").draws(range(5000))["gamma"])


VALUE_STRATEGY = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=5)),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.sampled_from(["uniform", "normal", "x"]), children)
    ),
    max_leaves=4,
)
DOTTED_KEYS = [
    f"{section}.{key}" if isinstance(value, dict) else section
    for section, value in load_config("slacs").to_dict().items()
    for key in (value if isinstance(value, dict) else [None])
]


@given(st.dictionaries(st.sampled_from(DOTTED_KEYS), VALUE_STRATEGY, min_size=1, max_size=2))
def test_any_override_round_trips_or_raises_input_error(overrides):
    try:
        config = load_config("slacs", overrides)
    except InputError as error:
        assert str(error).startswith("slacs: ")
    else:
        assert LensConfig.parse(config.to_dict()).to_dict() == config.to_dict()


def test_inferred_priors_reject_fixed_and_overridden_keys():
    config = load_config("mass-function")
    assert list(get_inferred_priors(config)) == list(config.infer)
    with pytest.raises(InputError, match="needs a prior"):
        get_inferred_priors(config.replace({"wdm.inverse_kev": 0.1}))
    with pytest.raises(InputError, match="particle_kev overrides it"):
        get_inferred_priors(config.replace({"wdm.particle_kev": 3}))
