"""The trainer's settings: their types, ranges and defaults, and which of them decide the result."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from onward.loop.intervals import parse_duration, parse_interval
from onward.store.manifest import MAX_SLICES, MAX_THREADS
from onward.training.optimizers import OptimizerSettings
from onward.training.phases import PhaseSettings
from onward.training.schedules import ScheduleSettings
from onward.training.setting_types import (
    Listed,
    Number,
    Patterns,
    Positive,
    Section,
    Whole,
    Word,
    checked_by,
    flattened,
    not_a_switch,
)
from onward.training.skips import parse_steps
from onward.training.warm_start.settings import InitSettings

# These may change freely on resume. Every other key is part of the run's identity.
OPERATIONAL = (
    "dir",
    "init",
    "workers",
    "device",
    "time_limit",
    "requeue",
    "checkpoint",
    "log",
    "samples",
    "nonfinite",
)


def _device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", name):
        raise ValueError("it should be auto, cpu, cuda, cuda:N or mps")
    return name


def _scores(best: Any) -> Any:
    modes = best.values() if isinstance(best, dict) else ()
    if not best or any(str(mode).lower() not in ("min", "max") for mode in modes):
        raise ValueError("it should be a score's name, a list of names, or names each with min or max")
    return best


Interval = Annotated[int | str, BeforeValidator(not_a_switch)]
Mode = Annotated[Literal["min", "max"], Word]


class EvalSettings(Section):
    every: Annotated[Interval, checked_by(parse_interval, "eval.every")] = "1epoch"
    at: Annotated[list[Annotated[Interval, checked_by(parse_interval, "eval.at")]], Listed] = []
    batch_size: Positive | None = None
    train: bool = False
    best: Annotated[str | list[str] | dict[str, Mode], BeforeValidator(_scores)] = "loss"
    mode: Mode | None = None
    top: Annotated[Positive, Field(le=1000)] = 1
    patience: Positive | None = None


class CheckpointSettings(Section):
    every: Annotated[Interval, checked_by(parse_interval, "checkpoint.every", may_be_time=True)] = "10min"
    keep: Positive = 3
    milestones: (
        Annotated[Interval, checked_by(parse_interval, "checkpoint.milestones")]
        | list[Annotated[Interval, checked_by(parse_interval, "checkpoint.milestones")]]
        | None
    ) = None
    leave_out_frozen: bool = False


class LogSettings(Section):
    every: Annotated[Interval, checked_by(parse_interval, "log.every")] = 10
    trackers: Annotated[list[Annotated[Literal["mlflow", "wandb"], Word]], Listed] = []


class SampleSettings(Section):
    every: Annotated[Interval, checked_by(parse_interval, "samples.every")] | None = "1epoch"
    at: Annotated[list[Annotated[Interval, checked_by(parse_interval, "samples.at")]], Listed] = []


class ModelSettings(Section):
    """One of several models. What it does not set is as at the top level."""

    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    schedule: ScheduleSettings = Field(default_factory=ScheduleSettings)
    best: str | None = None


class Settings(Section):
    dir: Annotated[str, Field(min_length=1)]
    seed: Annotated[int, BeforeValidator(not_a_switch)] = 0
    epochs: Whole | None = None
    steps: Whole | None = None
    epoch_size: Positive | None = None
    batch_size: Positive | None = None
    max_tokens: Positive | None = None
    slices: Annotated[Positive, Field(le=MAX_SLICES)] | None = None
    threads: Annotated[Positive, Field(le=MAX_THREADS)] | None = None
    precision: Annotated[Literal["fp32", "bf16", "fp16", "auto"], Word] = "fp32"
    parallel: Annotated[Literal["replicate", "fsdp"], Word] = "replicate"
    deterministic: bool = True
    compile: bool = False
    activation_checkpointing: bool = False
    init: Annotated[list[InitSettings], Listed] = []
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    schedule: ScheduleSettings = Field(default_factory=ScheduleSettings)
    freeze: Patterns = []
    ema: Annotated[Number, Field(gt=0, lt=1)] | None = None
    models: dict[
        Annotated[str, Field(pattern=r"^[A-Za-z0-9_]{1,80}$")],
        Annotated[ModelSettings, BeforeValidator(lambda own: own or {})],
    ] = {}
    skip_steps: Annotated[list[Annotated[Interval, checked_by(parse_steps, "skip_steps")]], Listed] = []
    phases: Annotated[list[PhaseSettings], Listed] = []
    eval: EvalSettings = Field(default_factory=EvalSettings)
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    log: LogSettings = Field(default_factory=LogSettings)
    samples: SampleSettings = Field(default_factory=SampleSettings)
    nonfinite: Annotated[Literal["stop", "skip"], Word] = "stop"
    device: Annotated[str, Word, AfterValidator(_device)] = "auto"
    workers: Annotated[Whole, Field(le=1024)] = 0
    time_limit: Annotated[str, checked_by(parse_duration, "time_limit")] | None = None
    requeue: bool = False

    @model_validator(mode="after")
    def _models_inherit(self) -> Self:
        for own in self.models.values():
            for name in ("optimizer", "schedule"):
                section = getattr(own, name)
                given = {key: getattr(section, key) for key in section.model_fields_set}
                setattr(own, name, getattr(self, name).model_copy(update=given))
        return self

    @model_validator(mode="after")
    def _shards_are_stored(self) -> Self:
        if self.parallel == "fsdp" and self.checkpoint.leave_out_frozen:
            raise ValueError("checkpoint.leave_out_frozen does not go with parallel=fsdp. Drop one")
        return self

    @property
    def depends_on_length(self) -> bool:
        schedules = [self.schedule, *(own.schedule for own in self.models.values())]
        return any(schedule.depends_on_length for schedule in schedules)

    def dump(self) -> dict[str, Any]:
        """For `config.yaml`. A model lists only what it does not inherit, so that it goes on inheriting."""
        values = self.model_dump(mode="json")
        for own in values["models"].values():
            for name in ("optimizer", "schedule"):
                own[name] = {key: value for key, value in own[name].items() if value != values[name][key]}
        return values

    def identity(self) -> dict[str, Any]:
        values = {key: value for key, value in self.dump().items() if key not in OPERATIONAL}
        # A key that only one start has would not count as a change, so open mappings stay whole.
        best = values["eval"].pop("best")  # whose order counts
        whole = {
            "models": values.pop("models"),
            "eval.best": list(best.items()) if isinstance(best, dict) else best,
        }
        whole["optimizer.options"] = values["optimizer"].pop("options")
        values = flattened(values) | whole
        every = parse_interval("eval.every", self.eval.every)
        values["eval.every"] = every.steps or f"{every.epochs}epoch"
        if not self.depends_on_length:  # the run can then be made longer at will
            del values["epochs"], values["steps"]
        return values
