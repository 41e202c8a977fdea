"""The trainer's settings: their types, ranges and defaults, and which of them decide the result."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from onward.errors import OnwardError, suggestion
from onward.loop.intervals import parse_duration, parse_interval
from onward.store.manifest import MAX_SLICES, MAX_THREADS

Model = TypeVar("Model", bound=BaseModel)

# These may change freely on resume. Every other key is part of the run's identity.
OPERATIONAL = ("dir", "workers", "device", "time_limit", "requeue", "checkpoint", "log", "nonfinite")


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _checked_by(parse: Any, name: str, **options: Any) -> AfterValidator:
    return AfterValidator(lambda value: parse(name, value, **options) and value)


def _device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", name):
        raise ValueError("it should be auto, cpu, cuda, cuda:N or mps")
    return name


Whole = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=0, lt=2**63)]
Positive = Annotated[Whole, Field(gt=0)]
Number = Annotated[float, BeforeValidator(_not_a_switch), Field(ge=0, allow_inf_nan=False)]
Beta = Annotated[Number, Field(lt=1)]
Every = Annotated[int | str, BeforeValidator(_not_a_switch)]
Word = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)


class OptimizerSettings(Section):
    name: Annotated[Literal["adamw"], Word] = "adamw"
    lr: Number = 1e-3
    weight_decay: Number = 0.01
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Number = 1e-8
    clip: Annotated[Number, Field(gt=0)] | None = None


class ScheduleSettings(Section):
    name: Annotated[Literal["constant", "linear", "cosine"], Word] = "constant"
    warmup: Number = 0  # steps, or below 1 a share of the run

    @property
    def depends_on_length(self) -> bool:
        return self.name != "constant" or 0 < self.warmup < 1


class EvalSettings(Section):
    every: Annotated[Every, _checked_by(parse_interval, "eval.every")] = "1epoch"
    best: str = "loss"
    mode: Annotated[Literal["min", "max"] | None, Word] = None


class CheckpointSettings(Section):
    every: Annotated[Every, _checked_by(parse_interval, "checkpoint.every", may_be_time=True)] = "10min"
    keep: Positive = 3
    leave_out_frozen: bool = False


class LogSettings(Section):
    every: Annotated[Every, _checked_by(parse_interval, "log.every")] = 10


class Settings(Section):
    dir: Annotated[str, Field(min_length=1)]
    seed: Annotated[int, BeforeValidator(_not_a_switch)] = 0
    epochs: Whole | None = None
    steps: Whole | None = None
    batch_size: Positive | None = None
    max_tokens: Positive | None = None
    slices: Annotated[Positive, Field(le=MAX_SLICES)] | None = None
    threads: Annotated[Positive, Field(le=MAX_THREADS)] | None = None
    precision: Annotated[Literal["fp32", "bf16", "fp16"], Word] = "fp32"
    parallel: Annotated[Literal["replicate", "fsdp"], Word] = "replicate"
    deterministic: bool = True
    compile: bool = False
    activation_checkpointing: bool = False
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    schedule: ScheduleSettings = Field(default_factory=ScheduleSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    log: LogSettings = Field(default_factory=LogSettings)
    nonfinite: Annotated[Literal["stop", "skip"], Word] = "stop"
    device: Annotated[str, Word, AfterValidator(_device)] = "auto"
    workers: Annotated[Whole, Field(le=1024)] = 0
    time_limit: Annotated[str, _checked_by(parse_duration, "time_limit")] | None = None
    requeue: bool = False

    def identity(self) -> dict[str, Any]:
        values = flattened(self.model_dump(mode="json", exclude=set(OPERATIONAL)))
        every = parse_interval("eval.every", self.eval.every)
        values["eval.every"] = every.steps or f"{every.epochs}epoch"
        if not self.schedule.depends_on_length:  # the run can then be made longer at will
            del values["epochs"], values["steps"]
        return values


def flattened(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= (
            flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
        )
    return flat


def keys_of(model: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        key, kind = f"{prefix}{field.alias or name}", field.annotation
        keys += keys_of(kind, f"{key}.") if isinstance(kind, type) and issubclass(kind, BaseModel) else [key]
    return keys


def validated(model: type[Model], values: Mapping[str, Any], prefix: str, known: list[str]) -> Model:
    """`known` are all the keys that a misspelt one may have meant."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        # A misspelt key also causes a missing one, and is the more useful of the two to hear about.
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise OnwardError(_explained(faults[0], prefix, known)) from None


def _explained(fault: ErrorDetails, prefix: str, known: list[str]) -> str:
    key, given = prefix + ".".join(map(str, fault["loc"])), fault["input"]
    if fault["type"] == "extra_forbidden":
        key = next(iter(flattened({key: given})), key)
        same_name = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
        cure = f"Did you mean {' or '.join(same_name)}?" if same_name else suggestion(key, known)
        return f"There is no setting {key}. {cure}"
    if inside := [other for other in known if other.startswith(f"{key}.")]:
        return f"{key} is {given!r}, but is a group of settings. Set one of {', '.join(inside)}."
    if fault["type"] == "missing" and key in known:
        return f"The setting {key} is missing. Add it to the config, or give {key}=... on the command line."
    key = next((other for other in known if f"{key}.".startswith(f"{other}.")), key)
    reason = fault["msg"].replace("Input", "it").removeprefix("Value error, ")
    return f"{key} is {given!r}, but {reason}."
