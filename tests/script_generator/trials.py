"""Kills and edits a generated script, and judges how it ends against an undisturbed twin."""

import json
import random
import signal
from typing import NamedTuple

import processes
from script_generator.probes import RESULT, run_script
from script_generator.scripts import ADDED_METRICS, HARMFUL, HARMLESS, Script, draw_script

EXACT, REFUSED, SAID_INEXACT = "exact", "refused", "said inexact"
UNVERIFIED, SILENTLY_WRONG, CRASHED = "unverified, and said so", "silently wrong", "crashed"
VERDICTS = (EXACT, REFUSED, SAID_INEXACT, UNVERIFIED, SILENTLY_WRONG, CRASHED)
UNEDITED, HARMLESS_EDIT, UNSTORABLE, HARMFUL_EDIT = GROUPS = (
    "no edit",
    "harmless edits",
    "state that cannot be stored",
    "a harmful edit",
)
_ALLOWED = {
    UNEDITED: {EXACT},
    HARMLESS_EDIT: {EXACT},
    UNSTORABLE: {EXACT, REFUSED, SAID_INEXACT},
    HARMFUL_EDIT: {EXACT, REFUSED, SAID_INEXACT, UNVERIFIED},
}
_STOPPED = (processes.KILLED, -signal.SIGTERM, 128 + signal.SIGTERM)
_ADMISSIONS = ("no longer bit-exact", "Not saved:", "It goes on from its stored value")
_UNVERIFIED = ("the resume is unverified", "Computed again, the batch of")


class Kill(NamedTuple):
    """Says where a script sends itself a signal, and how long it waits first."""

    place: str
    number: int
    signal: str
    pause: float


class Trial(NamedTuple):
    """Describes a script, and what is done to it."""

    script: Script
    kills: list[Kill]
    edits: list[str]
    edited_start: int
    """The first start that has the edits, counted from 0."""


class Judgement(NamedTuple):
    """Says how a trial has ended."""

    group: str
    verdict: str
    resumes: int
    """The starts that went on from a checkpoint."""
    details: str

    @property
    def is_allowed(self):
        return self.verdict in _ALLOWED[self.group]


def draw_trial(seed):
    script, chance = draw_script(seed), random.Random(f"trial {seed}")
    kind = chance.choices([(), HARMLESS, HARMFUL], [35, 45, 20])[0]
    edits = chance.sample(
        script.possible_edits(kind), chance.randint(1, 2) if kind is HARMLESS else len(kind[:1])
    )
    # A harmful edit needs steps that are left to harm.
    last = script.epochs * script.steps_per_epoch - (script.steps_per_epoch + 1 if kind is HARMFUL else 1)
    steps = sorted(chance.sample(range(min(script.save_every, last - 1), last + 1), chance.randint(1, 2)))
    kills = [
        _draw_kill(chance, script, step, may_end=step == steps[-1] and kind is not HARMFUL) for step in steps
    ]
    return Trial(script, kills, edits, chance.randint(1, len(kills)))


def _draw_kill(chance, script, step, may_end):
    places = {"start of a step": step, "end of a step": step}
    if script.has_epochs and chance.random() < 0.5:
        places = dict.fromkeys(["top of an epoch", "end of an epoch"], step // script.steps_per_epoch)
    if may_end and chance.random() < 0.04:
        places = {"after the loop": 0}
    name = chance.choice(["SIGKILL", "SIGKILL", "SIGTERM"])
    return Kill(*chance.choice(list(places.items())), name, chance.choice([0, 0.03, 0.03, 0.03]))


def judge(trial, root):
    """Carry out a trial in the empty directory `root`."""
    script, folder, said, resumes = trial.script, root / "killed", "", 0
    for number, kill in enumerate([*trial.kills, None]):
        before = _stored(folder)
        has_checkpoint = any(path.name == "manifest.json" for path in before)
        resumes += has_checkpoint
        if number == trial.edited_start:
            script = script.edited(trial.edits)
            said = "" if _group_of(script) == HARMFUL_EDIT else said
        outcome = _start(script, folder, kill)
        said += outcome.err
        if outcome.status not in _STOPPED:
            break
    if outcome.status == 2 and "Traceback" not in outcome.err:
        after = _stored(folder)
        faults = [str(path) for path in before | after if before.get(path) != after.get(path)]
        verdict = CRASHED if faults or not has_checkpoint else REFUSED
    elif outcome.status:
        verdict, faults = CRASHED, []
    else:
        faults = _differences(script, folder, root / "twin")
        verdict = _verdict_on_a_difference(script, said) if faults else EXACT
    details = (
        f"{script}\n{trial.kills}\n{script.edits} at start {trial.edited_start}\ndiffers: {faults}\n{said}"
    )
    return Judgement(_group_of(script), verdict, resumes, details)


def _group_of(script):
    if set(script.edits) & set(HARMFUL):
        return HARMFUL_EDIT
    return UNSTORABLE if not script.is_storable else HARMLESS_EDIT if script.edits else UNEDITED


def _verdict_on_a_difference(script, said):
    """Only a harmful edit is excused by the lack of a witness. State must come back without one."""
    if any(words in said for words in _ADMISSIONS):
        return SAID_INEXACT
    is_excused = _group_of(script) == HARMFUL_EDIT and any(words in said for words in _UNVERIFIED)
    return UNVERIFIED if is_excused else SILENTLY_WRONG


def _differences(script, folder, twin):
    """Compare with a twin that has had the edits from its start."""
    _start(script, twin, None).ok()
    ours, theirs = (
        json.loads((each / RESULT).read_text()) | {"metrics.jsonl": _log(each, script)}
        for each in (folder, twin)
    )
    return [name for name in theirs if ours[name] != theirs[name]]


def _log(folder, script):
    """Give the log's bytes, or its rows without a metric that an edit has added on the way."""
    log = (folder / "run" / "metrics.jsonl").read_bytes()
    if not {"new metric", "logged timing"} & set(script.edits):
        return log
    rows = (json.loads(line, parse_float=str) for line in log.splitlines())
    return [{name: value for name, value in row.items() if name not in ADDED_METRICS} for row in rows]


def _stored(folder):
    """Read what a refusal must leave as it was. A save that a kill has cut short is no checkpoint."""
    run = folder / "run"
    whole = [
        path for manifest in run.glob("checkpoints/*/manifest.json") for path in manifest.parent.iterdir()
    ]
    paths = [*whole, run / "metrics.jsonl", run / "witness.json"]
    return {path: path.read_bytes() for path in paths if path.is_file()}


def _start(script, folder, kill):
    folder.mkdir(exist_ok=True)
    for name, text in script.files().items():
        (folder / name).write_text(text)
    try:
        return processes.call(run_script, folder, kill)
    finally:
        processes.end_all()
