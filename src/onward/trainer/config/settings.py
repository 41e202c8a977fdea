"""The trainer's settings: their types, ranges and defaults, and which of them decide the result."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from onward.checkpoint.manifest import MAX_SLICES, MAX_THREADS
from onward.intervals import parse_duration, parse_interval
from onward.trainer.config.setting_types import (
    Listed,
    Number,
    Patterns,
    Positive,
    Section,
    Whole,
    Word,
    checked_by,
    flattened,
    not_a_bool,
)
from onward.trainer.optim.optimizers import OptimizerSettings
from onward.trainer.optim.schedules import ScheduleSettings
from onward.trainer.optim.skips import parse_steps
from onward.trainer.phases import PhaseSettings
from onward.trainer.warm_start.settings import InitSettings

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


Interval = Annotated[int | str, BeforeValidator(not_a_bool)]
Mode = Annotated[Literal["min", "max"], Word]


class EvalSettings(Section):
    """`eval.*`: when to validate, and which checkpoints count as the best."""

    every: Annotated[Interval, checked_by(parse_interval, "eval.every")] = "1epoch"
    """Steps (`500`) or epochs (`2epochs`) between validations."""
    at: Annotated[list[Annotated[Interval, checked_by(parse_interval, "eval.at")]], Listed] = []
    """Further steps or epochs, such as `[10, 100, 1epoch]`."""
    batch_size: Positive | None = None
    """Examples in a validation batch, by default as many as in a slice."""
    train: bool = False
    """Also score a fixed part of the training data, as large as the validation data."""
    best: Annotated[str | list[str] | dict[str, Mode], BeforeValidator(_scores)] = "loss"
    """The [score or scores](trainer.md#validation-and-the-best-checkpoints) that pick the best
    checkpoints."""
    mode: Mode | None = None
    """Whether the first score is best at its `min` or `max`. The default is `min` for a loss, an error, a
    perplexity and the like."""
    top: Annotated[Positive, Field(le=1000)] = 1
    """How many checkpoints to keep for each score."""
    patience: Positive | None = None
    """Stop after this many validations in which the first score did not improve."""


class CheckpointSettings(Section):
    """`checkpoint.*`: when to save, and which checkpoints to keep."""

    every: Annotated[Interval, checked_by(parse_interval, "checkpoint.every", may_be_time=True)] | None = None
    """Steps, epochs or time between saves. By default it follows a save's cost and the run's failures."""
    keep: Positive = 3
    """How many of the newest stay, besides the best and milestones."""
    milestones: (
        Annotated[Interval, checked_by(parse_interval, "checkpoint.milestones")]
        | list[Annotated[Interval, checked_by(parse_interval, "checkpoint.milestones")]]
        | None
    ) = None
    """Checkpoints to keep permanently: an interval (`1000`), or a list of steps and epochs."""
    leave_out_frozen: bool = False
    """Do not store parameters that are frozen from the start. They are checked on resume."""


class LogSettings(Section):
    """`log.*`: how often a row is logged, and which trackers get it."""

    every: Annotated[Interval, checked_by(parse_interval, "log.every")] = 10
    """Steps or epochs between rows of the log."""
    trackers: Annotated[list[Annotated[Literal["mlflow", "wandb"], Word]], Listed] = []
    """[`mlflow`, `wandb`](runs.md#mlflow-and-weights--biases) or both."""


class SampleSettings(Section):
    """`samples.*`: when the task makes samples."""

    every: Annotated[Interval, checked_by(parse_interval, "samples.every")] | None = "1epoch"
    """When to call the task's [`sample()`](trainer.md#logs-and-samples), besides at the end; `null` for
    never."""
    at: Annotated[list[Annotated[Interval, checked_by(parse_interval, "samples.at")]], Listed] = []
    """Further steps or epochs."""


class ModelSettings(Section):
    """One of several models. What it does not set is as at the top level."""

    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    """The optimizer of [one of several models](trainer.md#several-models), with the keys of `optimizer`."""
    schedule: ScheduleSettings = Field(default_factory=ScheduleSettings)
    """That model's schedule, with the keys of `schedule`."""
    best: str | None = None
    """The score that picks this model's own best checkpoint."""


class Settings(Section):
    """All settings of the trainer, except the task's own."""

    dir: Annotated[str, Field(min_length=1)]
    """The [run folder](storage.md), on disk or in S3. By default `runs/` and the task's name."""
    seed: Annotated[int, BeforeValidator(not_a_bool)] = 0
    """Decides the first weights, the data order and all random numbers. `onward.train` takes the script's."""
    epochs: Whole | None = None
    """The run's length in epochs. Giving it drops the task's default for `steps`, and vice versa."""
    steps: Whole | None = None
    """The run's length in steps. With both, the run ends at whichever comes first."""
    epoch_size: Positive | None = None
    """Examples in an epoch, by default all of them. None repeats before all have been used."""
    batch_size: Positive | None = None
    """Examples in a step, over all processes. It is 32 unless the task or `max_tokens` says otherwise."""
    max_tokens: Positive | None = None
    """A limit on a batch's examples times its longest length."""
    slices: Annotated[Positive, Field(le=MAX_SLICES)] | None = None
    """Micro-batches in a step, [shared among the processes](scaling.md#several-processes). Batch norm sees
    one at a time. By default the number of processes at the first start."""
    threads: Annotated[Positive, Field(le=MAX_THREADS)] | None = None
    """CPU threads of each process, which decide how sums are split. By default torch's choice at the first
    start."""
    precision: Annotated[Literal["fp32", "bf16", "fp16", "auto"], Word] = "fp32"
    """`bf16` and `fp16` use autocast; the weights keep their type. `auto` takes `bf16` if the processor of
    the first start has instructions for it, and the run keeps that choice."""
    parallel: Annotated[Literal["replicate", "fsdp"], Word] = "replicate"
    """[`fsdp`](scaling.md#fsdp) shards a model that is too large for one device."""
    deterministic: bool = True
    """False lets a [GPU](gpus.md) choose faster kernels, and gives up exactness."""
    compile: bool = False
    """Use [`torch.compile`](scaling.md#compiling), once for each shape of batch."""
    activation_checkpointing: bool = False
    """Recompute each [block](scaling.md#fsdp) in the backward pass, to save memory."""
    init: Annotated[list[InitSettings], Listed] = []
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    schedule: ScheduleSettings = Field(default_factory=ScheduleSettings)
    freeze: Patterns = []
    """[Patterns](trainer.md#optimizers-and-schedules) of parameters not to train. A wholly frozen module is
    also put in eval mode."""
    ema: Annotated[Number, Field(gt=0, lt=1)] | None = None
    """The decay of a [moving average](trainer.md#a-moving-average) of the weights, such as 0.999."""
    models: dict[
        Annotated[str, Field(pattern=r"^[A-Za-z0-9_]{1,80}$")],
        Annotated[ModelSettings, BeforeValidator(lambda own: own or {})],
    ] = {}
    skip_steps: Annotated[list[Annotated[Interval, checked_by(parse_steps, "skip_steps")]], Listed] = []
    """Steps whose batch is [left out](runs.md#fork), such as `[117, 120-125]`."""
    phases: Annotated[list[PhaseSettings], Listed] = []
    eval: EvalSettings = Field(default_factory=EvalSettings)
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    log: LogSettings = Field(default_factory=LogSettings)
    samples: SampleSettings = Field(default_factory=SampleSettings)
    nonfinite: Annotated[Literal["stop", "skip"], Word] = "stop"
    """Whether to `stop` or [`skip`](trainer.md#a-loss-that-is-not-finite) when a loss or gradient is not
    finite."""
    device: Annotated[str, Word, AfterValidator(_device)] = "auto"
    """`cpu`, `cuda`, `cuda:N` or `mps`. Only `cpu` has been run, and `cuda` [in simulation](gpus.md).
    Another kind of device ends [bit-exactness](guarantee.md)."""
    workers: Annotated[Whole, Field(le=1024)] = 0
    """The number of [loader processes](data.md#loader-workers)."""
    time_limit: Annotated[str, checked_by(parse_duration, "time_limit")] | None = None
    """Save and stop before this start has taken `3h50m`, `90s` or `3:50:00`."""
    requeue: bool = False
    """[Under SLURM](scaling.md#slurm), requeue the job after a stop for time."""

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
            raise ValueError("checkpoint.leave_out_frozen does not go with parallel=fsdp. Set it to false")
        return self

    @property
    def depends_on_length(self) -> bool:
        schedules = [self.schedule, *(own.schedule for own in self.models.values())]
        return any(schedule.depends_on_length for schedule in schedules)

    def dump(self) -> dict[str, Any]:
        """Return the values for `config.yaml`.

        A model lists only what it does not inherit, so that it goes on inheriting.
        """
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
