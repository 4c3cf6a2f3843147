import math
import re

import pytest

from halfmode import InputError
from halfmode.galaxies import StandIn
from halfmode.galaxies.subhalos import HostSelection
from halfmode.inference.hyperparameters import TrainingHyperparameters
from halfmode.lensing import LensConfig
from halfmode.wdm.surface_density import JointAnalysisSettings


@pytest.mark.parametrize(
    ("settings_class", "key", "value", "message"),
    [
        (JointAnalysisSettings, "scalings", [[math.nan, 1]], "must be a finite number, not nan"),
        (JointAnalysisSettings, "scalings", [[1, "inf"]], "must be a finite number, not inf"),
        (JointAnalysisSettings, "scalings", [[1, 2, 3]], "must be a list no longer than 2, not [1, 2, 3]"),
        (JointAnalysisSettings, "scalings", [[1]], "[1] has too few values"),
        (JointAnalysisSettings, "offset_sigma", True, "must be a number, not true or false"),
        (JointAnalysisSettings, "offset_sigma", "0,3", "must be a number, not '0,3'"),
        (JointAnalysisSettings, "offset_sigma", 2, "must be at most 1, not 2"),
        (JointAnalysisSettings, "extrapolate", 3, "must be true or false, not 3"),
        (JointAnalysisSettings, "radial_profile", "cored", "must be 'einasto' or 'nfw', not 'cored'"),
        (HostSelection, "host", "big", "must be an integer or 'auto' or 'most-massive', not 'big'"),
        (StandIn, "wdm_kev", [2, math.nan], "must be a finite number, not nan"),
        (LensConfig, "gamma", {"normal": [2, math.inf], "within": [1.5, 2.5]}, "must be a finite number, not inf"),
        (LensConfig, "gamma", {"uniform": [1.5, 2, 2.5]}, "must be a list no longer than 2, not [1.5, 2, 2.5]"),
        (LensConfig, "gamma", 10**400, "is outside the allowed range, 1.01 to 2.99"),
        (LensConfig, "galaxies.faintest", math.nan, "must be a finite number, not nan"),
        (LensConfig, "instrument.pixels", 40.5, "must be an integer, not 40.5"),
        (LensConfig, "infer", "gamma", "must be a list in square brackets, not 'gamma'"),
        (LensConfig, "lens", 3, "must be a section of keys, not 3"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_validation_error_names_key_and_expected_value(settings_class, key, value, message):
    with pytest.raises(InputError, match=rf"^user.toml: {key}\b.*{re.escape(message)}$"):
        settings_class.parse({}, {key: value}, origin="user.toml")


def test_infinity_is_accepted_for_unbounded_keys():
    assert StandIn.parse({"wdm_kev": [math.inf, math.inf]}).wdm_kev[0] == math.inf
    assert TrainingHyperparameters.parse(TrainingHyperparameters.parse({"clip": math.inf}).to_dict()).clip == math.inf
