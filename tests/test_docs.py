"""Run the docs' `sh` and `python` blocks, and the examples. `text` blocks need real data or long runs."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer

from halfmode.cli import app
from halfmode.lensing import load_config
from halfmode.lensing.data.tables import LensTableRow
from halfmode.wdm.surface_density import JointAnalysisSettings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```(sh|python|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE_BLOCK_PATTERN.search(page.read_text())], ids=lambda page: page.name
)
def test_page_code_blocks_run_in_order(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, code in CODE_BLOCK_PATTERN.findall(page.read_text()):
        if language == "python":
            exec(code, namespace)
        elif language == "toml":
            Path(code.split()[1]).write_text(code)  # the block's first line is "# name.toml"
            load_config(code.split()[1])
        for arguments in [shlex.split(line, comments=True) for line in code.splitlines()] if language == "sh" else []:
            if arguments[:2] == ["python", "-c"]:
                exec(arguments[2], {})
            elif arguments[-2:-1] == [">"]:
                Path(arguments[-1]).write_text(cli(*arguments[1:-2]).stdout)
            else:
                assert arguments[0] == "halfmode"
                cli(*arguments[1:])


@pytest.mark.parametrize(
    ("name", "expected_output"),
    [
        ("own_profile", "burkert: the largest"),
        ("own_source", "procedural (merging_pair)"),
        ("own_encoder", "1,024 views"),
    ],
)
def test_example_script_runs(name, expected_output, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert expected_output in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_reference_pages_document_every_key_and_command():
    def find_undocumented(names, page):
        text = (ROOT / "docs" / page).read_text()
        return [name for name in names if not re.search(rf"`[^`\n]*\b{re.escape(name)}\b[^`\n]*`", text)]

    config = load_config("slacs").to_dict()
    top_level_keys = {"gamma", "z_lens", "z_source", "infer"}
    keys = {key for name, value in config.items() for key in ([name] if name in top_level_keys else value)}
    assert find_undocumented(keys, "config.md") == []
    assert find_undocumented(JointAnalysisSettings.model_fields, "limit.md") == []
    assert find_undocumented(LensTableRow.model_fields, "real-lenses.md") == []
    groups = typer.main.get_command(app).commands
    commands = [
        f"{name} {subcommand}".strip()
        for name, group in groups.items()
        for subcommand in getattr(group, "commands", [""])
    ]
    assert find_undocumented(commands, "commands.md") == []
