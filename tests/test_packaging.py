"""The wheel, installed and run away from the checkout, with this environment's dependencies."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PLUGIN = """
import torch, onward

class Plain(onward.Task):
    def model(self): return torch.nn.Linear(1, 1)
    def data(self, split): return torch.ones(4, 1) if split == "train" else None
    def loss(self, model, batch): return model(batch).square().mean()
"""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "-q", *arguments, "--no-deps", "--no-index"], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    copy = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT / "src/onward", copy / "src/onward", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    pip("wheel", "--no-build-isolation", "--wheel-dir", copy, copy)
    return next(copy.glob("*.whl"))


@pytest.fixture(scope="module")
def site(wheel):
    venv.create(wheel.parent / "env")
    pip("--python", wheel.parent / "env/bin/python", "install", "--no-compile", wheel)
    (packages,) = wheel.parent.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return packages


def run(site, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    command = [site.parents[2] / "bin/onward", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_package(wheel):
    files = {path for path in (ROOT / "src/onward").rglob("*.*") if "__pycache__" not in path.parts}

    assert ROOT / "src/onward/py.typed" in files
    assert {ROOT / "src" / name for name in zipfile.ZipFile(wheel).namelist()} >= files


@pytest.mark.slow
def test_it_trains_and_reports(site):
    assert "finished at step 3" in run(site, "train", "digits", "steps=3", "threads=1").stderr
    assert run(site, "report", "runs").stdout == "Wrote report.html, on 1 run.\n"


@pytest.mark.slow
def test_libraries_of_another_environment_are_not_the_users_code(site):
    code = "import numpy, mine; from onward.checkpoint.users_code import source_digests as s; print(*s(()))"
    Path("mine.py").touch()

    assert subprocess.check_output([site.parents[2] / "bin/python", "-c", code], text=True) == "mine.py\n"


@pytest.mark.slow
def test_it_tells_its_version_and_completes_words(site):
    def completions(*words):
        line = {"COMP_WORDS": " ".join(["onward", *words]), "COMP_CWORD": str(len(words))}
        return run(site, _ONWARD_COMPLETE="complete_bash", **line).stdout.split()

    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert run(site, "--version").stdout == f"onward {version}\n"
    assert sorted(completions("rep")) == ["replay", "report"]
    assert completions("init", "g") == ["glow", "gpt"]


@pytest.mark.slow
def test_a_missing_extra_names_the_command_that_installs_it(site, wheel):
    Path("transformers.py").write_text("raise ModuleNotFoundError(name='transformers')")
    Path("rows.csv").write_text("text,label\ngood,a\nbad,b\n")

    outcome = run(site, "train", "classify", "task.train=rows.csv", PYTHONPATH=".")

    assert outcome.returncode == 2
    assert f"pip install 'onward[classify] @ {wheel.as_uri()}'" in outcome.stderr


@pytest.mark.slow
def test_another_package_adds_a_recipe(site):
    Path("plugin/plain").mkdir(parents=True)
    Path("plugin/plain/__init__.py").write_text(PLUGIN)
    Path("plugin/pyproject.toml").write_text(
        '[project]\nname = "plain"\nversion = "1"\nentry-points."onward.recipes".plain = "plain:Plain"\n'
    )
    pip("install", "--no-build-isolation", "--target", site, "./plugin")

    assert run(site, "train", "plain", "steps=2").returncode == 0
    assert "  name: plain\n" in Path("runs/plain/config.yaml").read_text()
