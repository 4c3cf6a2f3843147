import shutil

import h5py
import numpy as np
import pytest

from halfmode import galaxies

SMALL_CAMERA = {"pixels": 32, "pixel_kpc": 3.0, "oversampling": 2, "psf_fwhm_kpc": 3.0}


@pytest.fixture
def small_camera():
    return dict(SMALL_CAMERA)


@pytest.fixture(scope="session")
def _session_suite(tmp_path_factory):
    return galaxies.write_stand_in(tmp_path_factory.mktemp("dreams"), 5, overrides={"particles": 500})


@pytest.fixture
def suite(_session_suite, tmp_path):
    """A per-test copy of five mock boxes in the DREAMS layout, which the test may modify."""
    return shutil.copytree(_session_suite, tmp_path / "dreams")


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    settings = {**SMALL_CAMERA, "stand_in.particles": 500}
    path = tmp_path_factory.mktemp("data") / "data.h5"
    return galaxies.build("stand-in", path, galaxies=40, views=2, overrides=settings, threads=1)


@pytest.fixture(scope="session")
def model(dataset, tmp_path_factory):
    settings = {"baseline_steps": 30, "batch_size": 16}
    return galaxies.train(dataset, tmp_path_factory.mktemp("m") / "model", views=160, overrides=settings, threads=1)


@pytest.fixture(scope="session")
def stars():
    """A mock galaxy that is not in the built-in model's training set."""
    population = galaxies.StandIn()
    return galaxies.draw_stars(galaxies.draw_host(population, 1, seed=77), population)


@pytest.fixture
def create_point_source():
    def create_stars(position=(0, 0, 0), smoothing=0.0, age=5e9, **fields_by_name):
        return galaxies.Stars(np.array([position], float), [1e6], [age], [0.02], [smoothing], **fields_by_name)

    return create_stars


@pytest.fixture
def write_hdf5():
    def write(path, fields, **header):
        path.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(path, "w") as file:
            default_header = {"HubbleParam": 0.5, "Omega0": 0.3, "Time": 1.0, "BoxSize": 1000.0}
            file.create_group("Header").attrs.update({**default_header, **header})
            for name, values in fields.items():
                file[name] = values
        return path

    return write
