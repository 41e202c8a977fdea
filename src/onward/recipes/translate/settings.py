"""The `translate` recipe's settings, and which of them go together."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from onward import OnwardError
from onward.recipes.common.settings import FREE, Count, Finite, NotNegative, Rate, switch
from onward.recipes.common.summaries import Checked
from onward.toolkit import Listed, Section, Word

Words = Annotated[list[str], Listed]


class AdversarySettings(Section):
    """The `task.adversary.*` settings."""

    name: Annotated[Literal["brute_force", "random"], Word] = "brute_force"
    criterion: Annotated[
        Literal["all_bad_words", "cross_entropy", "force_words", "force_words_hinge"], Word
    ] = "all_bad_words"
    weight: Annotated[float, Field(ge=0, le=1)] = 0.5
    warmup_epochs: Annotated[int, Field(ge=0)] = 1
    swaps: Count = 1
    iterations: Count = 1
    gradient: Annotated[Literal["plain", "sign", "unit"], Word] = "plain"
    per_distance: bool = False
    temperature: Annotated[Finite, Field(gt=0)] | None = None
    words: Words = Field(default_factory=list)
    avoid: bool = False
    where: Annotated[Literal["all", "any", "first"], Word] = "all"
    allowed: Words = Field(default_factory=list)
    forbidden: Words = Field(default_factory=list)
    neighbours: Count | None = None
    cosine: bool = False

    @model_validator(mode="after")
    def _has_words_to_force(self) -> Self:
        if self.criterion.startswith("force_words") != bool(self.words):
            raise ValueError("`words` and the force_words criteria go together. Set both or neither")
        return self

    def unused_fields(self) -> dict[str, str]:
        """Only those that differ from their defaults."""
        unused = {"per_distance" if self.name == "random" else "temperature": f"its name is {self.name}"}
        if self.name == "random" and self.temperature is None:
            unused |= dict.fromkeys(
                ["criterion", "gradient"], "random swaps with no temperature use no gradient"
            )
        if not self.words:
            unused |= dict.fromkeys(["avoid", "where"], f"its criterion is {self.criterion}")
        if not self.neighbours:
            unused["cosine"] = "it has no neighbours"
        defaults = AdversarySettings()
        return {name: why for name, why in unused.items() if getattr(self, name) != getattr(defaults, name)}


class Architecture(BaseModel):
    """The settings that weights must have been learnt with to make sense."""

    architecture: str
    encoder_layers: int
    decoder_layers: int
    width: int
    heads: int
    feed_forward: int
    norm_first: bool
    attention: str
    characters: str | None


@dataclass
class TranslateSettings(Checked):
    """The `task.*` settings of the `translate` recipe."""

    train: list[Path]
    valid: list[Path] | None = None
    test: list[Path] | None = None
    weights: Path | None = None
    encoding: str = field(default="utf-8", metadata=FREE)
    max_length: Annotated[int, Field(gt=0, le=10_000)] = 256
    invalid: Annotated[Literal["error", "skip"], Word] = "error"

    tokens: Annotated[Literal["subwords", "words"], Word] = "subwords"
    vocabulary: Annotated[int, Field(gt=3)] = 8000
    shared_vocabulary: bool = True
    vocabulary_from: Path | list[Path] | None = None

    architecture: Annotated[Literal["transformer", "lstm", "hybrid"], Word] = "transformer"
    encoder_layers: Count = 3
    decoder_layers: Count = 3
    width: Count = 256
    heads: Count = 4
    feed_forward: Count = 512
    norm_first: bool = True
    attention: Annotated[Literal["dot", "mlp"], Word] = "dot"
    characters: Annotated[Literal["cnn", "lstm"], Word] | None = None
    dropout: Rate = 0.1
    members: list[Path] = field(default_factory=list)
    combine: Annotated[Literal["logits", "probabilities", "bottleneck"], Word] = "logits"

    label_smoothing: Rate = 0.1
    per_sentence: bool = False

    beam: Annotated[int, Field(gt=0, le=1000)] = 5
    valid_beam: Annotated[int, Field(ge=0, le=1000)] = 1
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = 1.0
    word_reward: Finite = 0.0
    unknown_reward: Finite = 0.0
    output_ratio: Annotated[float, Field(ge=0, le=100)] = 2.0
    bleu_tokenizer: Annotated[Literal["13a", "intl", "zh", "char", "none"], Word] = "13a"
    ensemble: Annotated[list[Path], Listed] = field(default_factory=list)
    ensemble_weights: list[NotNegative] = field(default_factory=list)

    adversary: Annotated[AdversarySettings | None, BeforeValidator(switch)] = None
    alternatives: Path | None = None
    attack: bool = False

    def __post_init__(self) -> None:
        for split in ("train", "valid", "test"):
            if (files := getattr(self, split)) is not None and (
                not isinstance(files, list | tuple) or len(files) != 2
            ):
                raise OnwardError(f"task.{split} needs two files: task.{split}=[SOURCE,TARGET].")
        if (adversary := switch(self.adversary)) is not None:
            adversary = AdversarySettings.model_validate(adversary)
        self.adversary = adversary
        step = 2 if self.architecture == "lstm" else self.heads
        if self.width % step:
            raise OnwardError(f"task.width is {self.width}, and this model needs a multiple of {step}.")
        if (self.adversary or self.attack) and self.characters:
            raise OnwardError("The adversary swaps whole embeddings, so it does not go with task.characters.")
        if self.attack and self.ensemble:
            raise OnwardError("task.attack follows one model's gradient. Leave out task.ensemble.")
        if len(self.members) == 1:
            raise OnwardError(
                "task.members needs two models or more. To go on from one, give it as init.from."
            )
        weights = self.ensemble_weights
        if weights and (len(weights) != 1 + len(self.ensemble) or not sum(weights)):
            raise OnwardError(
                f"task.ensemble_weights needs {1 + len(self.ensemble)} numbers, not all 0: one for this "
                "model, and one for each of task.ensemble."
            )

    @property
    def _unused(self) -> dict[str, str]:
        unused: dict[str, str] = {}
        if self.architecture != "hybrid":
            names = ["heads", "feed_forward", "norm_first"] if self.architecture == "lstm" else ["attention"]
            unused |= dict.fromkeys(names, f"task.architecture is {self.architecture}")
        if not self.members:
            unused["combine"] = "there are no task.members"
        if not self.ensemble:
            unused["ensemble_weights"] = "there is no task.ensemble"
        if self.adversary:
            unused |= {f"adversary.{name}": reason for name, reason in self.adversary.unused_fields().items()}
        return unused

    @property
    def _architecture(self) -> Architecture:
        return Architecture.model_validate(self, from_attributes=True)
