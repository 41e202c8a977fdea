"""Settings from files and from `key=value`."""

import re
from pathlib import Path

import pytest

from commands import cli
from onward import OnwardError
from onward.trainer.config.train_config import config_from_command
from onward.trainer.config.trees import interpolated, merged, parse_config, parse_overrides, to_yaml

CONFIG = "task:\n  name: digits\n  width: 4\nsteps: 5\noptimizer:\n  lr: 1e-4\n"


def from_file(text, *overrides):
    Path("c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return config_from_command("c.yaml", overrides)


def test_the_command_line_beats_the_file_which_beats_the_tasks_defaults():
    job = from_file(CONFIG, "task.width=6", "optimizer.eps=1e-6")

    assert job.task.width == 6
    assert (job.settings.optimizer.lr, job.settings.optimizer.eps, job.settings.optimizer.clip) == (
        1e-4,
        1e-6,
        1,
    )
    assert (job.settings.steps, job.settings.epochs) == (5, None)


@pytest.mark.parametrize(
    "text",
    [
        CONFIG.replace("\n", "\r\n"),
        "\ufeff" + CONFIG,
        "---\n" + CONFIG + "eval:\n...\n",
        CONFIG.replace("1e-4", "'0.0001'").replace("4\n", '"4"\n'),
        "task: digits\ntask.width: 4\nsteps: 5.0\noptimizer.lr: 1.0E-4\n",
        '{"task": {"name": "digits", "width": 4}, "steps": 5, "optimizer": {"lr": 0.0001}}',
    ],
    ids=["crlf", "bom", "markers", "quoted", "dotted", "json"],
)
def test_a_config_may_be_written_in_many_ways(text):
    assert from_file(text).config() == from_file(CONFIG).config()


def test_a_task_given_by_its_name_alone_takes_overrides():
    assert from_file("task: digits\n", "task.width=6").task.width == 6


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("steps", "1e3", 1000),
        ("steps", "00000400", 400),
        ("seed", "010", 10),
        ("dir", "1.10", "1.10"),
        ("dir", "no", "no"),
        ("dir", "2024-01-02", "2024-01-02"),
        ("time_limit", "3:50:00", "3:50:00"),
    ],
)
def test_yaml_does_not_reinterpret_a_value(key, text, value):
    in_file = from_file(f"task: digits\n{key}: {text}\n")
    on_the_line = config_from_command("digits", [f"{key}={text}"])

    assert getattr(in_file.settings, key) == getattr(on_the_line.settings, key) == value
    assert parse_config(to_yaml({key: value}), "stored") == {key: value}


def test_references_are_filled_in_after_the_overrides(monkeypatch):
    monkeypatch.setenv("SCRATCH", "big")

    assert (
        from_file("task: digits\ndir: ${oc.env:SCRATCH}/${seed}\nseed: 1", "seed=2").settings.dir == "big/2"
    )


def test_references_may_be_relative_indexed_nested_or_escaped():
    tree = {"a": {"b": [1, 2], "c": "${.b[1]}"}, "d": "${oc.env:NO_SUCH,${a.c}}", "e": r"\${x:y} \\${a.b.0}"}

    assert interpolated(tree) == {"a": {"b": [1, 2], "c": 2}, "d": "2", "e": r"${x:y} \1"}


@pytest.mark.parametrize(
    "line", ["kN: ${kM}${kM}", "kN: ['${kM}', '${..kM}']", "kN: ['${kM.-1}${kM[0]}']", "kN: &kN [*kM, *kM]"]
)
def test_a_config_that_doubles_at_each_line_is_refused(line):
    lines = [line.replace("N", str(number + 1)).replace("M", str(number)) for number in range(18)]

    with pytest.raises(OnwardError, match="over 20000 values"):
        from_file("\n".join([CONFIG, "k0: &k0 [x]", *lines]))


def test_aliases_cannot_multiply_a_long_text():
    with pytest.raises(OnwardError, match="256 KB"):
        from_file(f"{CONFIG}a: &a {'x' * 10_000}\nb: [{'*a, ' * 30}]")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no `key: value` lines"),
        ("steps: 5\n", "task.name is missing"),
        (CONFIG + "steps: 6\n", "line 7: steps is given twice"),
        (CONFIG.replace("  width", "\twidth"), "line 3: not valid YAML"),
        (CONFIG.replace("width: ", "width:\xa0"), "line 3: it holds a no-break space"),
        (CONFIG.replace("  width", "\xa0\xa0width"), "line 3: it holds a no-break space"),
        (f"```yaml\n{CONFIG}```\n", "Remove the lines of backticks"),
        (CONFIG.encode() + b"dir: caf\xe9\n", "line 7: the text is not UTF-8"),
        (CONFIG + "dir: ${oc.env:NO_SUCH_VARIABLE}\n", "NO_SUCH_VARIABLE"),
        (CONFIG.replace("\n", "\r").encode() + b"\xe9", "line 7: the text is not UTF-8"),
        (CONFIG + "dir: ${seeds}\n", "'seeds' not found"),
        (CONFIG + "dir: ${dir}\n", "dir: with aliases and references filled in"),
        (CONFIG + "dir: ${task.${steps}}\n", "dir: write a reference as"),
        (CONFIG + "a: &a [*a]\n", "levels"),
        (CONFIG + "schedule: cosine\n", "is a group of settings. Set one of schedule.name"),
        (CONFIG + "eval: {every: 10min}\n", "eval.every cannot be a time"),
        (CONFIG + "eval: {every: true}\n", "eval.every is True, but it should be a number"),
        (CONFIG + "batch_size: 2.5\n", "batch_size is 2.5"),
        (CONFIG + "lr: 0.1\n", "Did you mean optimizer.lr?"),
        (CONFIG + "dropout: 0.1\n", "Did you mean task.dropout?"),
        ("task: digits\nepochs: null\n", "Set epochs or steps"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_config_is_refused_with_its_cause(text, message):
    with pytest.raises(OnwardError, match=re.escape(message)):
        from_file(text)


def test_another_optimizer_does_not_inherit_the_arguments_that_a_task_chose_for_its_own():
    given = [[], ["optimizer.name=AdamW"], ["optimizer.name=sgd"]]

    jobs = [config_from_command("translate", ["task.train=[a,b]", *settings]) for settings in given]

    assert [job.settings.optimizer.betas is None for job in jobs] == [False, False, True]
    assert {job.settings.optimizer.clip for job in jobs} == {1}


def test_nor_does_another_schedule():
    schedule = config_from_command("spectrogram", ["task.train=a", "schedule.name=cosine"]).settings.schedule

    assert (schedule.every, schedule.warmup) == (None, 0.025)


def test_numbers_that_are_not_finite_come_back_from_a_stored_config():
    values = {"a": float("inf"), "b": -float("inf"), "c": float("nan"), "d": ".inf"}

    assert repr(parse_config(to_yaml(values), "config.yaml")) == repr(values)


@pytest.mark.parametrize(
    ("base", "override", "expected"),
    [
        ({"phases": [{"lr": 1}, {"lr": 2}]}, "phases.1.lr=3", {"phases": [{"lr": 1}, {"lr": 3}]}),
        ({"init": "a"}, "init.skip=head", {"init": {"from": "a", "skip": "head"}}),
        ({"init": [{"from": "a"}]}, "init.skip=head", {"init": {"from": "a", "skip": "head"}}),
        ({"eval": {"best": {"a": "max"}}}, "eval.best={b: min}", {"eval": {"best": {"b": "min"}}}),
    ],
    ids=str,
)
def test_an_override_reaches_what_it_names(base, override, expected):
    assert merged(base, parse_overrides([override])) == expected


@pytest.mark.parametrize(
    ("overrides", "rename"),
    [
        (["init=a.pt"], {}),
        (["init=[a.pt]"], {}),
        (["init.from=a.pt", "init.rename.encoder.*=body.*", "init.checkpoint=7"], {"encoder.*": "body.*"}),
        (
            ['init={from: a.pt, rename: {"0.*": "1.*", "2": "3", model: ""}}'],
            {"0.*": "1.*", "2": "3", "model": ""},
        ),
    ],
)
def test_warm_starts_are_stored_resolved_and_read_back(overrides, rename):
    job = config_from_command("digits", overrides)
    Path("config.yaml").write_text(text := to_yaml(job.config()))

    (stored,) = parse_config(text, "")["init"]
    assert (stored["from"], stored["rename"]) == (str(Path("a.pt").absolute()), rename)
    assert config_from_command("config.yaml", []).settings.init == job.settings.init


@pytest.mark.parametrize(
    ("recipe", "files"), [("digits", []), ("classify", ["task.train=train.csv", "task.valid=valid.csv"])]
)
def test_the_printed_config_is_the_recipes_default(recipe, files):
    Path(f"{recipe}.yaml").write_text(cli("init", recipe))

    assert config_from_command(f"{recipe}.yaml", []).config() == config_from_command(recipe, files).config()
