import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_cli_import_avoids_numpy_and_simulation_avoids_torch(tmp_path):
    program = (
        "import sys, halfmode.cli; assert not {'numpy', 'pydantic'} & set(sys.modules);"
        "halfmode.lensing.simulate('zhang2022', 1, 'x.h5', device='cpu'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("init zhang", "did you mean 'zhang2022'"),
        ("lens simulate absent.toml -n 1 -o x.h5", "'absent.toml' is not a TOML file or a preset"),
        ("lens simulate page.html -n 1 -o x.h5", "page.html: cannot be read as TOML"),
        ("lens simulate zhang2022 -n 0 -o x.h5", "at least one image"),
        ("lens simulate zhang2022 -n 1 -o .", "is a directory"),
        ("lens simulate zhang2022 -n 1 -o page.html", "page.html exists"),
        ("lens simulate zhang2022 -n 1 -o page.html/x.h5", "page.html"),
        ("lens simulate zhang2022 -n 1 -o x.h5 --fix gamma", "not of the form KEY=VALUE"),
        ("lens simulate zhang2022 -n 1 -o x.h5 --sources absent", "absent: no such file"),
        ("lens simulate zhang2022 -n 1 -o x.h5 --sources .", "neither a COSMOS catalogue nor FITS stamps"),
        ("lens simulate zhang2022 -n 1 -o x.h5 --device tpu", "choose cpu, cuda or auto"),
        ("lens infer zhang2022 absent.h5", "absent.h5: no such file"),
        ("lens infer zhang2022 page.html", "page.html: cannot be read as an image"),
        ("lens infer zhang2022 .", "cannot be read"),
        ("lens infer stand-in page.html", "neither a model directory nor a shipped model"),
        ("lens check zhang2022 -n 10 --size 50", "from 1 to n / 2"),
        ("lens train page.html -o m", "cannot be read as TOML"),
        ("lens tailor page.html -o c.toml", "page.html"),
        ("limit page.html", "cannot be read as a lens result"),
        ("forecast mass-function --wdm-kev 0.5", "knows those above 1.43"),
        ("reproduce zhang2021 -o out", "did you mean 'zhang2022'"),
        ("reproduce zhang2022 -o out --suite x", "suite does not apply"),
        ("reproduce zhang2022 -o out --minutes 0", "apply only with --retrain"),
        ("reproduce filipp2025 -o out --galaxies 0", "galaxies is 0"),
        ("data fetch cosmo", "did you mean 'cosmos'"),
    ],
)
def test_invalid_input_prints_message_and_exits_with_status_2(tmp_path, monkeypatch, cli, command, message):
    monkeypatch.chdir(tmp_path)
    Path("page.html").write_text("<html>")
    assert message in cli(*command.split(), status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["page.html"]
    assert Path("page.html").read_text() == "<html>"


def test_wheel_contains_package_and_runs_outside_checkout(tmp_path):
    def read_files(directory):
        paths = (path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
        return {path.relative_to(directory): path.read_bytes() for path in paths}

    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    assert read_files(tmp_path / "site" / "halfmode") == read_files(ROOT / "src" / "halfmode")
    program = "import halfmode.cli as cli; assert 'site/halfmode' in cli.__file__; cli.main()"
    command = [sys.executable, "-c", program, "init", "slacs"]
    output = subprocess.check_output(command, text=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "site"})
    assert "[subhalos]" in output


def test_demo_recovers_true_parameters(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = json.loads(cli("demo", "--seed", "1", "--json").stdout)
    gamma = output["combined"]["gamma"]
    assert abs(gamma["mean"] - output["true_gamma"]) < 3 * gamma["std"] < 0.2
    assert output["limit"]["lower_limit_kev_95"] > output["limit"]["prior_limit_kev_95"]
    assert output["limit"]["odds_against_cold"] < 3, "cold, the truth, is excluded"
    candidate, true_subhalo = output["subhalo"]["candidates"][0], output["subhalo"]["true"]
    assert (
        candidate["detected"]
        and abs(candidate["x"] - true_subhalo["x"]) + abs(candidate["y"] - true_subhalo["y"]) < 0.2
    )
    page = (tmp_path / "halfmode-demo" / "index.html").read_text()
    assert page.count("data:image/png") == 6
    assert "http" not in re.sub(r"data:image/png[^\"]*", "", page)
