"""The optimised inference paths agree with torch's reference implementations."""

import pytest
import torch

from halfmode import lensing
from halfmode.lensing.ratio_estimation.image_operations import (
    DIHEDRAL_TRANSFORM_COUNT,
    _compute_low_quantile,
    apply_dihedral_transform,
)
from halfmode.lensing.ratio_estimation.preprocessing import build_network_inputs


def test_fused_layers_on_transformed_patches_match_torch_on_transformed_images():
    model = lensing.load_model("zhang2022")
    simulation = lensing.Simulator("zhang2022", overrides={"subhalos.count": 20}).run(range(9))
    images, conditions = build_network_inputs(model.config, torch.tensor(simulation.images), simulation.parameters)
    # With gradients enabled, torch runs the layers.
    expected = torch.stack(
        [
            model.network.compute_features(apply_dihedral_transform(images, transform_index), conditions)
            for transform_index in range(DIHEDRAL_TRANSFORM_COUNT)
        ]
    )
    assert expected.requires_grad and expected.std(0).max() > 0.1
    with torch.no_grad():
        torch.testing.assert_close(
            model.network.compute_augmented_features(images, conditions), expected, rtol=0, atol=1e-3
        )


@pytest.mark.parametrize("quantile", [0.01, 0.25])
@pytest.mark.parametrize("column_count", [1, 7, 400])
def test_low_quantile_matches_nanquantile(quantile, column_count):
    values = torch.randn(3, column_count, generator=torch.Generator().manual_seed(0))
    values[1, ::3] = values[2] = torch.nan
    torch.testing.assert_close(
        _compute_low_quantile(values, quantile), values.nanquantile(quantile, dim=1), equal_nan=True
    )
