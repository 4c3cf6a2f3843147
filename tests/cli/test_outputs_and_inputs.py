"""No command overwrites one of its inputs, or starts work whose output it cannot write."""

import errno
import shutil
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits

import halfmode
from halfmode import galaxies, lensing
from halfmode.runtime import outputs
from halfmode.runtime.inputs import translate_read_errors
from halfmode.runtime.output_reservations import reserve_output
from halfmode.runtime.workers import Workers

PACKAGE = Path(halfmode.__file__).parent
BOX = "WDM/MW_zooms/SB4/box_0"
SNAPSHOT, GROUPS = f"suite/Sims/{BOX}/snap_090.hdf5", f"suite/FOF_Subfind/{BOX}/fof_subhalo_tab_090.hdf5"
HALOS = f"suite/Rockstar/{BOX}/out_90.list"


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    galaxies.write_stand_in(directory / "suite", 1, overrides={"particles": 300})
    galaxies.image(directory / SNAPSHOT, directory / "g.fits", threads=1)
    shutil.copy(directory / "g.fits", directory / "h.fits")
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "v1" / "two-parameter-model", directory / "lensing")
    shutil.copytree(PACKAGE / "galaxies" / "models" / "stand-in", directory / "galaxies")
    lensing.simulate("zhang2022", 1, directory / "data.h5", threads=1)
    fits.writeto(directory / "psf.fits", np.outer([1.0, 4, 1], [1, 4, 1]))
    fits.writeto(directory / "lens.fits", np.random.default_rng(0).normal(size=(100, 100)))
    (directory / "c.toml").write_text('preset = "zhang2022"\n[instrument]\npsf_file = "psf.fits"\n')
    (directory / "t.csv").write_text("image,psf,z_lens,z_source,theta_E\nlens.fits[0],psf.fits,0.2,0.6,1.2\n")
    (directory / "link.h5").symlink_to("data.h5")
    (directory / "hardlink.h5").hardlink_to(directory / "data.h5")
    (directory / "here").symlink_to(".")
    return directory


@pytest.fixture
def run_failing_command(input_directory, monkeypatch, cli):
    """Run a command, assert that it fails without changing any file, and return its standard error."""

    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in input_directory.rglob("*") if path.is_file()}

    def run_command(command):
        initial_times = get_modification_times()
        stderr = cli(*command.split(), status=2).stderr
        assert get_modification_times() == initial_times
        return stderr

    monkeypatch.chdir(input_directory)
    return run_command


@pytest.mark.parametrize(
    "command",
    [
        "lens simulate c.toml -n 1 -o c.toml",
        "lens simulate c.toml -n 1 -o psf.fits",
        "lens simulate zhang2022 -n 1 --sources . -o g.fits",
        "lens infer zhang2022 data.h5 -o data.h5",
        "lens infer zhang2022 data.h5 -o link.h5",
        "lens infer zhang2022 link.h5 -o data.h5",
        "lens infer zhang2022 data.h5 -o hardlink.h5",
        "lens infer zhang2022 data.h5 -o here/data.h5",
        "lens infer zhang2022 data.h5 --report data.h5",
        "lens infer slacs t.csv -o lens.fits",
        "lens infer slacs t.csv --report psf.fits",
        "lens infer lensing data.h5 -o lensing/weights.safetensors",
        "lens tailor t.csv -o t.csv",
        "lens tailor t.csv -o psf.fits",
        "lens check lensing --report lensing/model.json",
        "lens rmo c.toml --report psf.fits",
        f"galaxy image {SNAPSHOT} -o {SNAPSHOT}",
        f"galaxy image {SNAPSHOT} -o {GROUPS}",
        f"galaxy image {SNAPSHOT} --set psf=psf.fits -o psf.fits",
        f"galaxy fit {HALOS} -o {HALOS}",
        f"galaxy fit {HALOS} --report {GROUPS}",
        f"galaxy build suite -o {SNAPSHOT}",
        f"galaxy build suite -o new.h5 --report {HALOS}",
        "galaxy build stand-in --like g.fits -o g.fits",
        "galaxy train data.h5 -o new --report data.h5",
        "galaxy check galaxies data.h5 --report galaxies/weights.safetensors",
        "galaxy predict stand-in g.fits h.fits --wdm-kev 3 -o h.fits",
        "galaxy predict stand-in g.fits --mask psf.fits --wdm-kev 3 -o psf.fits",
        "limit data.h5 --report data.h5",
        "forecast lensing --report lensing/model.json",
        "closed-loop lensing -o lensing/weights.safetensors",
    ],
)
def test_output_that_is_also_input_is_rejected(run_failing_command, command):
    assert "both read and written" in run_failing_command(f"{command} --overwrite")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("lens infer zhang2022 data.h5 -o x --report x", "two outputs"),
        (f"galaxy fit {HALOS} -o x --report here/x", "two outputs"),
        ("galaxy train data.h5 -o x --report x/model.json --overwrite", "is inside the output directory x"),
        ("lens infer zhang2022 absent.h5 -o suite --overwrite", "is a directory"),
        ("lens infer zhang2022 absent.h5 -o t.csv/x.h5", "cannot be written"),
        ("reproduce zhang2022 -o t.csv", "cannot be written"),
    ],
)
def test_invalid_output_is_rejected_before_inputs_are_read(run_failing_command, command, message):
    assert message in run_failing_command(command)


@pytest.mark.parametrize(
    "command",
    [
        "demo -o new",
        "data fetch slacs --url file:absent -o new",
        "data fetch cosmos --url file:absent -o new",
        "reproduce zhang2022 -o new",
        "reproduce filipp2025 -o new",
        "lens simulate absent -n 1 -o new/x.h5",
        "lens train absent -o new",
        "lens infer absent absent -o x.h5",
        "lens check absent --report x.html",
        "galaxy image absent -o x.fits",
        "galaxy train absent -o new",
    ],
)
def test_read_only_directory_is_rejected_before_inputs_are_read(run_failing_command, monkeypatch, command):
    def raise_read_only(**_):  # file permissions have no effect when tests run as root
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(outputs, "TemporaryFile", raise_read_only)
    assert "(Read-only file system); choose another path" in run_failing_command(command)


def test_output_conflict_bypasses_worker_exception_handler(tmp_path):
    def read_or_skip(path):
        try:
            with translate_read_errors(path, "text"):
                return path.read_text()
        except Exception:
            return None

    (tmp_path / "a").write_text("user data")
    with (
        pytest.raises(halfmode.InputError, match="both read and written"),
        reserve_output(tmp_path / "a", overwrite=True),
    ):
        list(Workers(2).map(read_or_skip, [tmp_path / "a"]))
