"""Test how a fit ends: each `FitStatus`, unexpected exceptions, and errors that must precede the work."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from synthetic_lens import PSF

import halfmode
from halfmode import InputError, lensing
from halfmode.lensing.modelling import commands, scan_results, settings, single_lens
from halfmode.lensing.modelling.diagnostics import FitStatus
from halfmode.lensing.modelling.subhalo_scan import SubhaloFit

STORED_FITS = Path(__file__).parents[2] / "fixtures" / "v1" / "lens-fits.h5"


def create_blank_observation(name="blank"):
    pixels = np.random.default_rng(0).normal(size=(32, 32))
    return halfmode.observe(pixels, 0.1, name=name, noise=np.ones_like(pixels), psf=PSF)


@pytest.fixture
def lens_table(tmp_path):
    """Write a table of three blank images, named a, b and c."""
    fits.writeto(tmp_path / "image.fits", create_blank_observation().pixels)
    fits.writeto(tmp_path / "psf.fits", PSF)
    rows = [f"{name},image.fits,psf.fits,0.1" for name in "abc"]
    (tmp_path / "lenses.csv").write_text("\n".join(["name,image,psf,pixel_scale", *rows]))
    return tmp_path / "lenses.csv"


@pytest.fixture
def fitted_names(monkeypatch):
    """Replace the solver by one that finds no lens, and list the names of the lenses that reach it."""
    names = []
    monkeypatch.setattr(single_lens, "fit_best_trial", lambda observation, *_, **__: names.append(observation.name))
    return names


def patch_solver_to_raise(monkeypatch, error):
    def raise_for_lens_b(observation, *_, **__):
        if observation.name == "b":
            raise error

    monkeypatch.setattr(single_lens, "fit_best_trial", raise_for_lens_b)


@pytest.mark.parametrize("status", FitStatus)
def test_json_names_the_status(status):
    summary = lensing.LensFit("lens", "" if status is FitStatus.GOOD else status.format_reason("details")).to_dict()
    assert (summary["status"], summary["good"]) == (status.value, status is FitStatus.GOOD)


def test_missing_file_and_empty_image_have_statuses(tmp_path):
    empty = replace(create_blank_observation(), pixels=np.full((32, 32), np.nan))
    results = lensing.fit([tmp_path / "missing.fits", empty], threads=1)
    assert [fit.status for fit in results] == [FitStatus.UNREADABLE, FitStatus.NO_DATA]


def test_false_alarm_probability_falls_with_score_unless_candidate_is_rejected():
    halos = [SubhaloFit(None, np.zeros(4), np.ones(4), 0.0, score, "") for score in (0, 4, 12)]
    assert halos[0].false_alarm_probability == 1 > halos[1].false_alarm_probability > halos[2].false_alarm_probability
    assert [halo.detected for halo in halos] == [False, False, True]
    assert replace(halos[2], failure_reason="the subhalo is outside the search region").false_alarm_probability == 1


def test_numerical_error_is_a_status_with_exit_status_0(lens_table, cli, monkeypatch):
    patch_solver_to_raise(monkeypatch, np.linalg.LinAlgError("not positive definite"))
    lens = json.loads(cli("lens", "fit", lens_table, "--json").stdout)["lenses"][1]
    assert (lens["status"], lens["traceback"]) == (FitStatus.FAILED, None) and "numerical error" in lens["reason"]


@pytest.mark.parametrize("error", [ValueError("a bug\0"), RuntimeError("a bug"), KeyError("a bug")], ids=repr)
def test_unexpected_exception_keeps_traceback_and_other_lenses(error, lens_table, cli, monkeypatch, caplog):
    patch_solver_to_raise(monkeypatch, error)
    output = lens_table.with_name("scan.h5")
    for _ in range(2):  # the second run reads the finished file
        assert "1 of them ended in an internal error" in cli("lens", "scan", lens_table, "-o", output, status=1).stdout
    results = lensing.load_fits(output)
    assert [fit.status for fit in results] == [FitStatus.NO_ARCS, FitStatus.FAILED, FitStatus.NO_ARCS]
    assert "raise_for_lens_b" in results[1].traceback and results[1].traceback in caplog.text


def test_unexpected_exception_in_scan_keeps_the_fit(monkeypatch):
    monkeypatch.setattr(scan_results, "scan_for_subhalos", lambda *_, **__: [][0])
    stored = lensing.load_fits(STORED_FITS)[1]
    (scanned,) = results = lensing.scan(stored, threads=1)
    assert results.internal_error_count == 1 and "IndexError" in scanned.traceback
    assert scanned.parameters == stored.parameters and not scanned.good


def test_unexpected_exception_stops_population_inference(lens_table, monkeypatch):
    patch_solver_to_raise(monkeypatch, ValueError("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        lensing.infer("mass-function", lens_table, threads=1)


@pytest.mark.parametrize("name", ["J2300\0", "J2300\udcff"], ids=ascii)
def test_unstorable_name_is_rejected_before_the_work(name, fitted_names):
    with pytest.raises(InputError, match="rename the lens"):
        lensing.fit([create_blank_observation(), create_blank_observation(name)], threads=1)
    assert fitted_names == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--fits", "out"], "2-c.fit.fits exists"),
        (["--coolest", "out"], "psf.fits exists"),
        (["--fits", "psf.fits"], "cannot be written"),
        (["--table", "psf.fits"], "psf.fits exists"),
        (["--table", "table.xlsx"], "no table suffix"),
        (["--table", "lenses.csv", "--overwrite"], "both read and written"),
        (["--table", "same.fits", "-o", "same.fits"], "two outputs"),
        (["--fits", "same", "-o", "same"], "both a file and a directory"),
    ],
)
def test_unusable_output_is_rejected_before_the_work(options, message, lens_table, fitted_names, cli, monkeypatch):
    monkeypatch.chdir(lens_table.parent)
    Path("out/1-b").mkdir(parents=True)
    for path in ("out/2-c.fit.fits", "out/1-b/psf.fits"):
        Path(path).touch()
    assert message in cli("lens", "fit", lens_table, *options, status=2).stderr
    assert fitted_names == []


def test_changed_settings_invalidate_checkpoints_and_finished_file(lens_table, fitted_names, monkeypatch):
    def list_inference_job_keys():
        return [job.key for job in commands.build_fit_jobs(repr, lens_table, None, "cpu")]

    output, original_keys = lens_table.with_name("fits.h5"), list_inference_job_keys()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch_solver_to_raise(patch, KeyboardInterrupt())
        lensing.fit(lens_table, output, threads=1)
    with monkeypatch.context() as patch:
        patch.setattr(settings, "MASS", replace(settings.MASS, shear_sigma=0.123))
        lensing.fit(lens_table, output, threads=1)
        assert fitted_names == ["a", "b", "c"] and set(original_keys).isdisjoint(list_inference_job_keys())
    with pytest.raises(InputError, match=r"different settings\.mass\.shear_sigma"):
        lensing.fit(lens_table, output, threads=1)
