"""Every key that the user sets takes effect, or raises an error that names what overrides it."""

import numpy as np
import pytest
from astropy.io import fits

from halfmode import InputError, init
from halfmode.lensing import LensConfig, Simulator, load_config, simulate, train
from halfmode.lensing.simulation.config import PRESET_DIRECTORY
from halfmode.lensing.simulation.sources.catalogues import load_config_for_sources
from halfmode.runtime.settings import apply_overrides, format_toml

PRESET_NAMES = sorted(path.stem for path in PRESET_DIRECTORY.glob("*.toml"))


@pytest.fixture
def write_config(tmp_path):
    def write_text(text):
        (tmp_path / "c.toml").write_text(text)
        return tmp_path / "c.toml"

    return write_text


def format_complete_config(changed_values=None):
    """Format a config as earlier versions of `lens tailor` did: with every key, including ineffective ones."""
    instrument_overrides = {
        "instrument.filter": "F160W",
        "instrument.pixel_scale": 0.025,
        "instrument.zero_point": 25.2,
    }
    return format_toml(apply_overrides(load_config("slacs", instrument_overrides).to_dict(), changed_values or {}))


def test_precedence_is_preset_instrument_file_overrides(write_config):
    path = write_config('Preset = "slacs"\n[Instrument]\nName = "Euclid-VIS"\nexposure = 500\nread_noise = 2\n')
    instrument = load_config(path, {"instrument.read_noise": 7}).instrument
    assert instrument.cosmic_rays == load_config("slacs").instrument.cosmic_rays
    assert (instrument.name, instrument.filter, instrument.pixel_scale) == ("euclid-vis", "VIS", 0.101)
    assert (instrument.background_rms, instrument.noise_correlation) == (None, 0)
    assert (instrument.exposure, instrument.read_noise) == (500, 7)
    instrument = load_config(path, {"instrument.name": "roman-wfi-f129"}).instrument
    assert (instrument.pixel_scale, instrument.exposure) == (0.11, 500)


@pytest.mark.parametrize("name", PRESET_NAMES)
def test_named_instrument_and_recipe_replace_preset_values(name):
    selections = {"instrument.name": "euclid-vis", "training.Recipe": "Paper"}
    expected = LensConfig.parse({}, selections)
    for config in (load_config(name, selections), LensConfig.parse(load_config(name).to_dict()).replace(selections)):
        for key in ("filter", "pixel_scale", "zero_point", "exposure", "background_rms", "psf_fwhm", "psf_wings"):
            assert getattr(config.instrument, key) == getattr(expected.instrument, key)
        assert (config.training.encoder, config.training.repeats, config.source.zero_point) == ("resnet18", 1, None)


@pytest.mark.parametrize(("key", "value"), [("instrument.name", "euclid-vis"), ("training.recipe", "paper")])
def test_named_defaults_overridden_by_file_are_rejected(write_config, key, value):
    for text, overrides in ((format_complete_config(), {key: value}), (format_complete_config({key: value}), {})):
        with pytest.raises(InputError, match=f"{key} = '{value}' is overridden by the keys"):
            load_config(write_config(text), overrides)


@pytest.mark.parametrize("name", ["slacs", "zhang2022"])
def test_copied_preset_cannot_silently_override_named_instrument(write_config, name):
    with pytest.raises(InputError, match=r"overridden by the keys.*pixel_scale"):
        load_config(write_config(init(name)), {"instrument.name": "euclid-vis"})


def test_complete_config_file_loads_with_ineffective_keys(write_config):
    mass_function_config = load_config("mass-function").to_dict()
    for changed_values in (
        {},
        {key: mass_function_config[key] for key in ("infer", "gamma", "wdm", "subhalos", "line_of_sight")},
    ):
        config = load_config(write_config(format_complete_config(changed_values | {"instrument.read_noise": 3.0})))
        assert config.scalars() == load_config("slacs", changed_values | {"instrument.zero_point": 25.2}).scalars() | {
            "instrument.pixel_scale": 0.025
        }


def test_stored_config_retains_ineffective_keys_and_instrument_values():
    changed_values = {
        "instrument.name": "euclid-vis",
        "subhalos.log10_surface_density": -2.0,
        "training.clip": "Infinity",
    }
    config = LensConfig.parse(load_config("zhang2022").to_dict(), changed_values).replace({"z_lens": 0.3})
    assert (config.instrument.pixel_scale, config.subhalos.log10_surface_density) == (0.08, -2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[subhalos]\nlog10_surface_density = {uniform = [-3, -1]}",
            "density has no effect because subhalos.count overrides",
        ),
        ('infer = ["subhalos.concentration_factor"]', "is to be inferred, but has no effect while subhalos.profile"),
        ("[instrument]\nsky_brightness = 20\nbackground_rms = 0.01", "because instrument.background_rms"),
        ('[instrument]\npsf_fwhm = 0.1\npsf_file = "p.fits"', "because instrument.psf_file"),
        ("[wdm]\ninverse_kev = 0.1\nparticle_kev = 3", "because wdm.particle_kev"),
        ("[subhalos]\ncentred_sheet = false", "while subhalos.mass_sheet is false"),
        ('[galaxies]\nleave_out = "rows.csv"', "leave_out has no effect without real galaxies"),
        ("[subhalos]\ncount = 1\n[Subhalos]\nCount = 2", "Subhalos.Count is set twice"),
    ],
)
def test_file_with_ineffective_key_is_rejected(write_config, text, message):
    with pytest.raises(InputError, match=f"c.toml: .*{message}"):
        Simulator(write_config(f'preset = "zhang2022"\n{text}'))


def test_overrides_can_disable_file_key_or_unset_overriding_key(write_config):
    path = write_config('preset = "mass-function"\n[subhalos]\nlog10_surface_density = -2\n[line_of_sight]')
    config = load_config(path, {"subhalos.count": 3})
    assert (config.subhalos.count, config.line_of_sight.planes) == (3, 10)
    config = load_config(
        "slacs", {"subhalos.count": "none", "subhalos.log10_surface_density": -2, "lens_light": "None"}
    )
    assert (config.subhalos.count, config.lens_light) == (None, None)


def test_path_key_is_relative_to_file_and_case_insensitive(write_config, tmp_path):
    assert load_config(write_config('[Instrument]\nPSF_File = "p.fits"')).instrument.psf_file == tmp_path / "p.fits"


def test_galaxy_keys_are_validated_against_source_type(tmp_path):
    smooth_overrides, stamps = {"galaxies.procedural": "smooth"}, tmp_path / "stamps.fits"
    assert load_config_for_sources("zhang2022", smooth_overrides, stamps, training=True).galaxies.procedural == "smooth"
    for overrides, sources in (
        (smooth_overrides, stamps),
        (smooth_overrides, lambda rng: None),
        ({"galaxies.faintest": 22}, stamps),
    ):
        with pytest.raises(InputError, match="has no effect"):
            load_config_for_sources("zhang2022", overrides, sources)


def test_training_rejects_ineffective_inferred_key():
    with pytest.raises(InputError, match="gamma is to be inferred, but has no effect"):
        load_config("zhang2022", {"subhalos.profile": "nfw"}, training=True)


def test_dataset_retains_training_overrides_and_rejects_key_both_set_and_fixed(tmp_path):
    changed_values = {"training.batch_size": 7, "subhalos.count": 0}
    assert (
        simulate("zhang2022", 1, tmp_path / "d.h5", overrides=changed_values, threads=1).config.training.batch_size == 7
    )
    with pytest.raises(InputError, match="gamma is both set and fixed"):
        simulate("zhang2022", 1, tmp_path / "e.h5", overrides={"gamma": 2}, fix={"gamma": 2.2})


# Candidate values by key: the first that differs from the preset's is used. Unlisted numeric keys are scaled.
ALTERNATIVE_VALUES = {
    "infer": [["lens.theta_E"]],
    "profile": ["nfw", "power_law"],
    "placement": ["field", "arcs"],
    "concentration_relation": [[1.0, -0.05]],
    "count": [7],
    "collapsed_fraction": [0.9],
    "collapsed_per_dex": [-5],
    "mass_min": [1.5e8],
    "mass_max": [3e10],
    "magnitude": [21.5],
    "R_half": [0.3],
    "faintest_surface": [18],
    "zero_point": [24.5],
    "particle_kev": [0.5],
    "cosmic_rays": [30],
    "background_rms": [0.02],
    "psf_fwhm": [0.4],
    "psf_wings": [[[0.3, 3]]],
    "name": ["euclid-vis"],
    "filter": ["F606W"],
    "split": ["test"],
    "where": [{"SAMPLE": "a"}],
    "leave_out": ["rows.csv"],
    "procedural_share": [0.3],
    "vary": [True],
    "procedural": ["smooth", "broad"],
    "images_per_made_galaxy": [1],
    "supersampling": [3, 2],
    "tolerance": [1e-2],
    "known": [["z_lens"]],
    "recipe": ["paper"],
    "encoder": ["compact"],
    "inputs": ["whitened"],
    "head": ["classifier"],
    "optimiser": ["adamw"],
    "schedule": ["plateau"],
}


def choose_alternative_value(key, value):
    if (name := key.split(".")[-1]) in ALTERNATIVE_VALUES:
        return next(candidate for candidate in ALTERNATIVE_VALUES[name] if candidate != value)
    if isinstance(value, dict):
        low, high = value.get("within") or next(iter(value.values()))
        return 0.7 * low + 0.3 * high
    if isinstance(value, bool):
        return not value
    return value + 1 if isinstance(value, int) else 0.8 * value or 0.1


def compute_outputs(preset, overrides):
    """Return the simulated images with their filters, and the settings that training reads."""
    simulator = Simulator(preset, overrides=overrides)
    config, observations = simulator.config, simulator.observations([3, 4])
    training = {key: value for key, value in config.training if key != "recipe"}
    return (
        [(observation.pixels.tobytes(), observation.filter) for observation in observations],
        training,
        config.infer,
        config.preparation,
    )


@pytest.mark.parametrize("preset", PRESET_NAMES)
def test_each_key_changes_images_or_training_or_is_rejected(preset, tmp_path):
    fits.writeto(tmp_path / "psf.fits", np.outer([1.0, 2, 1], [1.0, 3, 1]))
    config = load_config(preset)
    small_overrides = {"instrument.pixels": 24, "instrument.pixel_scale": 4 * config.instrument.pixel_scale}
    if config.subhalos.count is not None:
        small_overrides["subhalos.count"] = 20
    config_values = load_config(preset, small_overrides).to_dict()
    sections = load_config("slacs").to_dict() | {
        name: value for name, value in config_values.items() if value is not None
    }
    keys = {name: sections.pop(name) for name in ("infer", "gamma", "z_lens", "z_source")}
    keys |= {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    baseline, ineffective_keys, error_messages = compute_outputs(preset, small_overrides), [], []
    for key, value in keys.items():
        alternative = tmp_path / "psf.fits" if key == "instrument.psf_file" else choose_alternative_value(key, value)
        try:
            if compute_outputs(preset, small_overrides | {key: alternative}) == baseline:
                ineffective_keys.append(key)
        except InputError as error:
            error_messages.append(str(error))
    assert ineffective_keys == []
    assert [text for text in error_messages if "has no effect" not in text and " needs " not in text] == []
    assert len(error_messages) < len(keys) / 3


def test_each_training_key_changes_the_trained_model(tmp_path, monkeypatch):
    """The previous test shows that the training keys reach the config. This one shows that training uses them."""
    monkeypatch.setattr("halfmode.lensing.ratio_estimation.training_data.PIXELS_BETWEEN_REPEATS", 1)
    monkeypatch.setattr("halfmode.lensing.ratio_estimation.training_data.MIN_CYCLE_LENGTH", 1)
    small_overrides = {
        "instrument.pixels": 24,
        "instrument.pixel_scale": 0.3,
        "subhalos.count": 2,
        "source.R_half": 0.5,
    }
    small_overrides |= {"training.batch_size": 8, "training.validation_images": 16, "training.encoder": "compact"}

    def train_and_summarise(name, changed_values):
        model = train(
            "zhang2022", tmp_path / name, views=48, overrides=small_overrides | changed_values, threads=1, device="cpu"
        )
        weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
        return weights, len(model.card["history"]["validations"])

    baseline = train_and_summarise("baseline", {})
    assert train_and_summarise("repeat", {}) == baseline
    values = {"encoder": "ring", "clip": 1e-6, "views_per_validation": 16}
    # keep_best and hardening have an effect only in longer runs.
    keys = {
        key: value
        for key, value in load_config("zhang2022", small_overrides).training
        if key not in ("keep_best", "hardening")
    }
    changed_values = {key: values.get(key) or choose_alternative_value(key, value) for key, value in keys.items()}
    assert [
        key for key, value in changed_values.items() if train_and_summarise(key, {f"training.{key}": value}) == baseline
    ] == []
