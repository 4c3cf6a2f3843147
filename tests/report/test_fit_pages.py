"""Test the report of `lens fit` and `lens scan`, on a stored scan whose lenses are renamed and edited."""

import html
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from astropy.io import fits

import halfmode
from halfmode import InputError, lensing
from halfmode.lensing.modelling.results import Estimate
from halfmode.report import fit_pages

STORED_SCAN = Path(__file__).parents[1] / "fixtures" / "v1" / "lens-scan.h5"
MARKUP_NAME = '../</script><img src=x onerror="document.title=1">{{ 7 * 7 }}'
BROWSER_SCRIPT = """<script>addEventListener("pageshow", () => {
  const listNames = () => [...table.tBodies[0].rows].map((row) => row.cells[0].textContent).join();
  const states = [listNames()], header = table.tHead.rows[0].cells[1];
  for (const action of [
    () => moreButton.click(), () => header.click(), () => header.click(),
    () => { searchInput.value = "LENS 1"; searchInput.dispatchEvent(new Event("input", { bubbles: true })); },
    () => { searchInput.value = ""; statusSelect.value = "no data";
            statusSelect.dispatchEvent(new Event("input", { bubbles: true })); },
  ]) { action(); states.push(listNames()); }
  document.title = states.join("|");
});</script>"""


@pytest.fixture(scope="module")
def stored_fit():
    return lensing.load_fits(STORED_SCAN)[1]


@pytest.fixture
def write_survey_report(monkeypatch, tmp_path):
    """Write the report of a list of complete fits, and return its path."""
    monkeypatch.setattr(lensing.LensFits, "__getitem__", lambda self, index: self.summaries[index])

    def write_report(lens_fits, name="scan.html", overwrite=False):
        halfmode.write_report(lensing.LensFits(tmp_path, lens_fits), tmp_path / name, overwrite)
        return tmp_path / name

    return write_report


def test_small_report_is_one_page_with_reasons_flags_and_escaped_text(stored_fit, write_survey_report, tmp_path):
    rejected = replace(stored_fit.candidates[0], detected=False, rejection_reason="it is <i>outside</i>")
    images = {**stored_fit.images, "unlensed": stored_fit.images["arcs"] / 2}
    fit = replace(stored_fit, name=MARKUP_NAME, candidates=(rejected,), fixed_parameters=("lens.gamma",), images=images)
    page = write_survey_report(
        [fit, lensing.LensFit("b", "failed: internal error", traceback="in <module>")]
    ).read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["scan.html"] and len(page) < 150_000
    assert re.findall(r'href="#(lens-\d+)"', page) == re.findall(r'<h2 id="(.+?)"', page) == ["lens-0", "lens-1"]
    assert MARKUP_NAME in html.unescape(page) and "<img src=x" not in page and page.count("</script>") == 1
    for expected in ("Ruled out: it is &lt;i&gt;outside", "Unlensed light", "in &lt;module&gt;", ">fixed at "):
        assert expected in page
    assert f"{fit.parameters['gamma']:.2f}" not in page
    fit.to_fits(tmp_path / "fit.fits")
    np.testing.assert_array_equal(fits.getdata(tmp_path / "fit.fits", "UNLENSED"), images["unlensed"])


def test_large_report_links_to_a_page_and_thumbnail_for_each_lens(stored_fit, write_survey_report, monkeypatch):
    monkeypatch.setattr(fit_pages, "MAX_SINGLE_PAGE_LENSES", 2)
    lens_fits = [stored_fit, replace(stored_fit, name=MARKUP_NAME), lensing.LensFit("b", "unreadable: missing")]
    path = write_survey_report(lens_fits, "a #1.html")
    targets = [path.parent / unquote(url) for url in re.findall(r'(?:href|src)="(.+?)"', path.read_text())]
    assert sorted(targets) == sorted((path.parent / "a #1_lenses").iterdir()) and len(targets) == 5
    for page_path in (target for target in targets if target.suffix == ".html"):
        (index_url,) = re.findall(r'href="(.+?)"', page_path.read_text())
        assert (page_path.parent / unquote(index_url)).samefile(path)
    path.unlink()
    with pytest.raises(InputError, match="_lenses exists"):
        write_survey_report(lens_fits, path.name)
    assert write_survey_report(lens_fits, path.name, overwrite=True).exists()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
def test_browser_pages_sorts_and_filters_the_index(stored_fit, write_survey_report, monkeypatch, tmp_path):
    monkeypatch.setattr(fit_pages, "ROWS_PER_BATCH", 2)
    template = replace(stored_fit, images={}, candidates=())
    lens_fits = [
        replace(template, name=f"lens {index}", parameters=template.parameters | {"theta_E": Estimate(radius, 0.1)})
        for index, radius in enumerate([2.0, 10.0, 0.5])
    ]
    path = write_survey_report([lensing.LensFit("blank", "no data: none", candidates=()), *lens_fits])
    path.write_text(path.read_text().replace("</body>", f"{BROWSER_SCRIPT}</body>"))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    document = subprocess.run([*command, path.as_uri()], capture_output=True, text=True, check=True, timeout=120).stdout
    assert re.search("<title>(.*)</title>", document)[1].split("|") == [
        "blank,lens 0",
        "blank,lens 0,lens 1,lens 2",
        "lens 2,lens 0",
        "lens 1,lens 0",
        "lens 1",
        "blank",
    ]
