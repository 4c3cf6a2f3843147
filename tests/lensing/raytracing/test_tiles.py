import numpy as np
import pytest

from halfmode.lensing import Simulator
from halfmode.lensing.raytracing.tiles import add_tree_deflections


@pytest.mark.parametrize("profile", ["power_law", "truncated_nfw"])
@pytest.mark.parametrize("stretch", [1.0, 0.3])  # deflection by earlier planes compresses the tiles
def test_tree_deflections_are_within_tolerance_of_direct_sum(profile, stretch):
    simulator = Simulator("zhang2022", overrides={"subhalos.profile": profile, "subhalos.count": 300})
    grid, halos = simulator.renderer.ray_grid, simulator.renderer.draw_halos(simulator.scenes(range(8))[1])
    tolerance = simulator.config.accuracy.tolerance
    for plane in halos.planes.ravel():
        tree_sum, direct_sum = np.zeros((2, 2, len(grid.x)), np.float32)
        for alpha, sum_tolerance in ((tree_sum, tolerance), (direct_sum, 0.0)):
            add_tree_deflections(
                halos.coefficient_table,
                plane["start"],
                plane["stop"],
                grid.x,
                grid.y * stretch,
                alpha,
                grid.tiles,
                sum_tolerance,
            )
        error = np.hypot(*(tree_sum - direct_sum))
        assert 0 < np.sqrt((error**2).mean()) < 0.4 * tolerance
        assert error.max() < 3 * tolerance
