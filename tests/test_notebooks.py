"""The API's behaviour in a Jupyter notebook."""

import inspect
import re
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import halfmode
from halfmode import InputError, galaxies, lensing

EXAMPLES = Path(__file__).parents[1] / "examples"
PUBLIC_OBJECTS = [getattr(package, name) for package in (halfmode, lensing, galaxies) for name in package.__all__]


def test_example_notebook_runs_and_displays_results(tmp_path):
    notebook = nbformat.read(EXAMPLES / "tour.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    displayed_data = [output.data for cell in notebook.cells for output in cell.get("outputs", ()) if "data" in output]
    summaries_with_figures = [data["text/plain"] for data in displayed_data if "<img" in data.get("text/html", "")]
    for expected_text in ("Observation of", "subhalo at", "gamma =", "log10_m_wdm"):
        assert any(expected_text in summary for summary in summaries_with_figures), expected_text
    assert any("image/png" in data for data in displayed_data), "a figure from .plot() is not drawn"
    assert "data:image/png" in (tmp_path / "scan.html").read_text()


def test_array_containers_have_short_repr():
    simulator, population = lensing.Simulator("zhang2022", overrides={"subhalos.count": 7}), galaxies.StandIn()
    stars = galaxies.draw_stars(galaxies.draw_host(population, 0), population)
    for instance, expected_text in [
        (simulator, "100×100 pixels of 0.08″"),
        (simulator.config, "LensConfig of gamma"),
        (simulator.run(range(3)), "3 images"),
        (simulator.lens(0), "9 components in one plane"),
        (simulator.observations([0])[0], "100% usable"),
        (lensing.Stamp(np.ones((30, 30))), "(30, 30)"),
        (stars, f"{len(stars.masses):,} particles"),
        (galaxies.Subhalos(np.full(500, 1e8)), "5e+10 M☉"),
    ]:
        assert expected_text in repr(instance)
        assert len(repr(instance)) < 120


def test_model_repr_is_its_summary():
    assert repr(lensing.load_model("slacs")).startswith("Lens model slacs")


def test_html_repr_escapes_observation_name():
    observation = halfmode.observe(np.random.default_rng(0).normal(size=(30, 50)), 0.1, name="<script>")
    assert "&lt;script&gt;" in observation._repr_html_()
    assert observation.plot().axes[0].get_xlim() == (-2.5, 2.5)


@pytest.mark.parametrize(
    ("command", "call_api"),
    [
        ("galaxy fit masses.txt", lambda: galaxies.fit("masses.txt")),
        (
            "lens rmo zhang2022 --set subhalos.count=3",
            lambda: lensing.rmo("zhang2022", overrides={"subhalos.count": 3}),
        ),
        ("lens infer zhang2022 x.h5", lambda: lensing.infer("zhang2022", "x.h5", compare=True)),
    ],
    ids=["galaxy fit", "lens rmo", "lens infer"],
)
def test_write_report_matches_cli_report(command, call_api, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savetxt("masses.txt", [6e7, 9e7, 2e8, 3e8, 8e8, 4e9])
    lensing.simulate("zhang2022", 2, "x.h5")
    cli(*command.split(), "--report", "command.html")
    halfmode.write_report(result := call_api(), "python.html")
    assert Path("python.html").read_text() == Path("command.html").read_text()
    with pytest.raises(InputError, match="exists"):
        halfmode.write_report(result, "python.html")


def test_write_report_rejects_unsupported_type(tmp_path):
    with pytest.raises(InputError, match="a LensConfig has no page"):
        halfmode.write_report(lensing.load_config("slacs"), tmp_path / "page.html")


@pytest.mark.parametrize(
    "function", [*filter(inspect.isfunction, PUBLIC_OBJECTS)], ids=lambda function: function.__name__
)
def test_public_docstring_documents_parameters_and_return_value(function):
    docstring, signature = inspect.getdoc(function), inspect.signature(function)
    assert re.findall(r"^    \**(\w+): ", docstring, re.MULTILINE) == list(signature.parameters)
    assert ("Returns:" in docstring) == (signature.return_annotation is not None)
