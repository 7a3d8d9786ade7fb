"""Runs the `sh` and `python` blocks of each page, in order, and writes its TOML files."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from support import ROOT

from cimc.training.recipe import find_recipe

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SLOW_PAGES = ("training", "analysis", "measuring", "language", "zoo", "targets")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.stem in SLOW_PAGES)) for page in PAGES]
)
def test_a_pages_commands_and_code_run(cli, page):
    scope = {}
    for language, text in blocks(page):
        assert language in ("sh", "python", "toml", "text")
        if language == "toml":
            Path(text.splitlines()[0].removeprefix("# ")).write_text(text, encoding="utf-8")
        elif language == "python":
            exec(compile(text, page.name, "exec", dont_inherit=True), scope)
        for line in text.splitlines() if language == "sh" else ():
            program, *words = shlex.split(line, comments=True)
            status, _, err = cli(*words)
            assert (program, status) == ("cimc", 0), f"{line}\n{err}"


def test_the_recipe_shown_is_the_default_one(tmp_path):
    (tmp_path / "shown.toml").write_text(dict(blocks(ROOT / "docs" / "training.md"))["toml"], encoding="utf-8")
    assert find_recipe(tmp_path / "shown.toml") == find_recipe("default")


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            linked = page.parent / path if path else page
            assert linked.exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                f"{page.name}: {anchor}"
            )


@pytest.mark.slow
def test_the_example_of_ones_own_loop(cli):
    assert (
        runpy.run_path(ROOT / "examples" / "own_loop.py")["result"]["mean"] > 0.75
        and Path("build/own-loop/model.onnx").exists()
    )
