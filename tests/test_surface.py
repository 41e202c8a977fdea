"""What users write against. Adding to these lists is a decision, and so is a line in the docs."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import onward
from commands import recipe, recipe_names
from onward import toolkit
from onward.cli import app
from onward.trainer.config.setting_types import keys_of
from onward.trainer.config.settings import OPERATIONAL, Settings
from onward.trainer.config.task_fields import settings_model

ROOT = Path(__file__).resolve().parents[1]
RECIPES = ROOT / "src/onward/recipes"
NAMES = (
    "Callback Loss OnwardError Run Task attach generator load mix now repeat_draws seed shard stream train"
)
TOOLKIT = (
    "ASSETS LORA DrivenRun Listed ReadFile Section Vocabulary Word evaluating is_drill is_run json_list "
    "load_weights may_store missing_extra pass_over printable read_asset say start_at suggestion to_device"
)
TASK = (
    "callbacks collate counts data data_faults defaults export initialize inputs lengths loss metrics "
    "model predict reopen sample summary unused_fields vocabularies"
)
RUN = "batch_index batches close dir epoch epochs finish ignore keep load log state step steps track tracked"
COMMANDS = "average check diff doctor drill eval export fork init predict replay report status train"
IDENTITY = """
    seed epochs steps epoch_size batch_size max_tokens slices threads precision
    parallel deterministic compile activation_checkpointing
    optimizer.name optimizer.lr optimizer.weight_decay optimizer.betas optimizer.eps optimizer.momentum
    optimizer.options optimizer.clip optimizer.groups.match optimizer.groups.lr_scale
    optimizer.groups.weight_decay
    schedule.name schedule.warmup schedule.floor schedule.decay schedule.every schedule.at schedule.factor
    schedule.patience schedule.metric freeze ema models.best
    skip_steps phases.steps phases.epochs phases.lr phases.freeze phases.task
    eval.every eval.at eval.batch_size eval.train eval.best eval.mode eval.top eval.patience
"""
FREE = """
    dir init.from init.checkpoint init.only init.skip init.rename init.state
    checkpoint.every checkpoint.keep checkpoint.milestones checkpoint.leave_out_frozen log.every
    log.trackers samples.every samples.at nonfinite device workers time_limit requeue
"""
# A model's own optimizer and schedule have the keys of the top level's.
KEYS = [key for key in keys_of(Settings) if not key.startswith(("models.optimizer.", "models.schedule."))]


def public(thing):
    return " ".join(name for name in dir(thing) if not name.startswith("_"))


def test_the_public_names():
    assert (public(onward), public(onward.Task), public(onward.Run)) == (NAMES, TASK, RUN)
    assert public(onward.Callback) == "on_close on_log on_start on_step_end"
    assert toolkit.__all__ == TOOLKIT.split()
    assert all(hasattr(toolkit, name) for name in toolkit.__all__)
    assert all(inspect.getdoc(getattr(onward, name)) for name in NAMES.split())
    assert (
        sorted(command.name or command.callback.__name__ for command in app.registered_commands)
        == COMMANDS.split()
    )
    assert recipe_names() == ["classify", "digits", "ehr", "glow", "gpt", "spectrogram", "translate"]


def test_the_settings_and_which_may_change_freely():
    free = [key for key in KEYS if key.partition(".")[0] in OPERATIONAL]

    assert free == FREE.split()
    assert [key for key in KEYS if key not in free] == IDENTITY.split()


def test_the_docs_name_each_setting_method_and_command():
    text = "".join(page.read_text() for page in [*ROOT.glob("docs/*.md"), *RECIPES.rglob("README.md")])
    options = inspect.signature(onward.Run).parameters.keys()
    for form, names in [
        ("`{}`", KEYS),
        ("`{}", [*TASK.split(), *RUN.split(), *options, *TOOLKIT.split()]),
        ("`onward.{}", NAMES.split()),
        ("onward {}", COMMANDS.split()),
    ]:
        assert [name for name in names if form.format(name) not in text] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", recipe_names())
def test_the_page_of_a_recipe_has_each_of_its_settings_in_a_table(name):
    lines = (RECIPES / name / "README.md").read_text().splitlines()
    first_cells = "".join(line.split("|")[1] for line in lines if line.startswith("|"))

    assert [
        key for key in keys_of(settings_model(recipe(name)), "task.") if f"`{key}`" not in first_cells
    ] == []


@pytest.mark.slow
def test_importing_onward_loads_no_recipe_dependency():
    code = """
import sys, onward
assert "torch" not in sys.modules
onward.Run, onward.train
print(*sys.modules)
"""
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout

    assert {"onward.recipes", "transformers", "pyarrow", "pandas", "sklearn", "s3fs"}.isdisjoint(
        loaded.split()
    )
