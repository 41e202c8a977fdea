"""Follows each guide from top to bottom in an empty folder, and checks what the other pages only show.

A block that begins with a file's name in a comment is saved as that file. Other Python is run as a script.
The commands of an `sh` block are run, and those of a `bash` block are only checked. A `py` block is an
excerpt of a script that other tests run.
"""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from commands import recipe, recipe_names
from onward.cli import app
from onward.trainer.config.setting_types import flattened, keys_of
from onward.trainer.config.settings import Settings
from onward.trainer.config.task_fields import settings_model
from onward.trainer.config.trees import parse_overrides
from processes import call, onward, script
from runs import metrics

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md"] + [
    page for top in ("docs", "examples", "benchmarks", "src") for page in sorted((ROOT / top).rglob("*.md"))
]
GUIDES = [ROOT / "README.md"] + [
    ROOT / f"docs/{name}.md"
    for name in ("own-loop", "trainer", "settings", "using", "runs", "data", "scaling")
]
NEEDS_MORE = ("make ", "sbatch ", "torchrun --nnodes")  # than an empty folder on one machine


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(block):
    return [line for line in block.replace("\\\n", " ").splitlines() if line.strip()]


def run_python(code):
    Path("snippet.py").write_text(code)
    call(lambda: sys.path.insert(0, "") or script("snippet.py")).ok()


def run_command(line):
    match shlex.split(line, comments=True):
        case ["onward", *arguments]:
            onward(*arguments).ok()
        case ["python", *arguments]:
            call(script, *arguments).ok()
        case _:
            subprocess.run(line, shell=True, check=True, capture_output=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_can_be_followed(page, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    for language, block in blocks(page):
        if named := re.match(r"# (\w+\.(py|yaml))\n", block):
            Path(named[1]).write_text(block)
        elif language == "python":
            run_python(block)
        elif language == "sh":
            for line in commands(block):
                if not line.startswith(NEEDS_MORE):
                    run_command(line)

    runs = list(Path("runs").iterdir())
    assert runs and all(metrics(run) for run in runs)


def test_no_other_page_has_python():
    assert [page for page in PAGES if page not in GUIDES and "python" in dict(blocks(page))] == []


def test_each_command_that_is_shown_has_real_options_and_settings():
    known = {"task.name", *keys_of(Settings)}
    known |= {key for name in recipe_names() for key in keys_of(settings_model(recipe(name)), "task.")}
    known |= {"task.width"}  # of the guide's own task
    lines = [
        line for page in PAGES for kind, block in blocks(page) if "sh" in kind for line in commands(block)
    ]
    shown = [match[1] for line in lines if (match := re.search(r"(?:^| )onward ([a-z]+ .*)", line))]

    assert len(shown) > 40
    for line in shown:
        name, *arguments = shlex.split(line, comments=True)
        given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
        for key in flattened(parse_overrides(given.get("overrides") or [])):
            assert any(f"{key}.".startswith(f"{each}.") or each.startswith(f"{key}.") for each in known), line


def test_each_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (
                    page,
                    file,
                )


def test_the_tables_of_settings_are_current():
    for page, text in runpy.run_path(str(ROOT / "scripts/settings_reference.py"))["pages"]().items():
        assert page.read_text() == text, "run `make docs`"
