"""A causal model of `transformers` and its tokenizer: pretrained, new, or read back from an export."""

import copy
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import torch
from numpy.typing import NDArray
from torch import nn

from onward import OnwardError
from onward.recipes.common import needed
from onward.recipes.common.checks import TokenCounts
from onward.recipes.common.lora import LoraSettings, add_lora, export_lora
from onward.recipes.common.pretrained import (
    config_fingerprint,
    load_pretrained,
    load_tokenizer,
    quiet,
    token_names,
    unknown_id,
)
from onward.recipes.gpt.settings import GptSettings
from onward.toolkit import Vocabulary, is_run

END_OF_TEXT = "<|endoftext|>"
_NEW_CONTEXT = 256
# GPT-1 learnt from words as spaCy splits them ("did n't", "tom 's"), which its Hub tokenizer does not do.
_GPT1_WORDS = r"\w+?(?=n't\b)|n't\b|(?<=\w)'(?:s|m|d|re|ve|ll)\b|\w+|\.{2,}|-+|[^\w\s]"


class Markers(NamedTuple):
    """The ids of fine-tuning's new tokens. No text spells them."""

    start: int
    delimiter: int
    classify: int


class Backbone:
    """A causal model's config and tokenizer, from which the model is built."""

    def __init__(self, config: Any, tokenizer: Any, source: str | None) -> None:
        """`source` is where the weights come from. With none, they start at random."""
        self.config, self.tokenizer, self._source = config, tokenizer, source
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise OnwardError(f"task.model: {source} has no tokenizer.json. Choose a model that has one.")
        self.encoder = copy.deepcopy(tokenizer.backend_tokenizer)
        """The tokenizer's engine, set to neither cut nor pad."""
        self.encoder.no_truncation()
        self.encoder.no_padding()
        if (tokens := self.encoder.get_vocab_size()) > config.vocab_size:
            raise OnwardError(
                f"task.model: the tokenizer of {source} has {tokens} tokens, and the model only "
                f"{config.vocab_size}. Check that they belong together."
            )
        self.markers = Markers(
            *getattr(config, "marker_ids", range(config.vocab_size, config.vocab_size + 3))
        )
        self.fingerprint = config_fingerprint(source) if source else ""
        if type(tokenizer).__name__ == "OpenAIGPTTokenizer":
            _split_as_gpt1_did(self.encoder)

    @classmethod
    def pretrained(cls, name: str, dropout: float | None, has_weights: bool = True) -> Self:
        transformers = needed("transformers", "gpt")
        if is_run(name) and not (Path(name) / "config.json").exists():
            raise OnwardError(
                f"task.model: {name} is a run folder. Export it first (onward export {name} --out DIR), "
                "and give task.model=DIR."
            )
        config = load_pretrained(transformers.AutoConfig, name)
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
        reads_both_ways = (
            type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING or config.model_type == "xlnet"
        )
        if not is_causal or reads_both_ways or config.get_text_config() is not config:
            raise OnwardError(
                f"task.model: {name} is not a left-to-right model of text alone. Choose one such as "
                "distilbert/distilgpt2, or use the classify recipe."
            )
        return cls(_with_dropout(config, dropout), load_tokenizer(name), name if has_weights else None)

    @classmethod
    def reopened(cls, folder: Path, settings: GptSettings) -> Self:
        """Read what `export` wrote. The weights under an adapter are not there, but in `task.model`."""
        if settings.lora and settings.pretrained:
            return cls.pretrained(settings.pretrained, settings.dropout)
        return cls.pretrained(str(folder), None, has_weights=False)

    @classmethod
    def new(cls, settings: GptSettings, tokenizer_json: str) -> Self:
        transformers = needed("transformers", "gpt")
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=needed("tokenizers", "gpt").Tokenizer.from_str(tokenizer_json),
            bos_token=END_OF_TEXT,
            eos_token=END_OF_TEXT,
        )
        config = transformers.GPT2Config(
            vocab_size=len(tokenizer),
            n_positions=settings.context or _NEW_CONTEXT,
            n_embd=settings.width,
            n_layer=settings.layers,
            n_head=settings.heads,
            activation_function="gelu_pytorch_tanh",
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
        )
        return cls(_with_dropout(config, settings.dropout), tokenizer, None)

    def context(self, wanted: int | None) -> int:
        positions = getattr(self.config, "max_position_embeddings", getattr(self.config, "max_seq_len", None))
        if wanted and positions and wanted > positions:
            raise OnwardError(f"task.context is {wanted}, but the model reads at most {positions} tokens.")
        return wanted or min(positions or 1024, 1024)

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self.encoder.encode_batch_fast(texts, add_special_tokens=False)]

    def counts(self, ids: NDArray[Any]) -> TokenCounts:
        return TokenCounts(ids, unknown_id(self.tokenizer), lambda number: self.encoder.decode([number]))

    def build(self, transfer: int | None = None) -> Any:
        """With `transfer`, only the embeddings and that many of the lowest blocks are pretrained."""
        if (blocks := self.config.num_hidden_layers) < (transfer or 0):
            raise OnwardError(f"task.transfer is {transfer}, but the model has {blocks} blocks.")
        if self._source is None or transfer == -1:
            model = self._random()
        elif transfer in (None, blocks):
            model = self._loaded(self._source)
        else:
            model = self._random()
            model.load_state_dict(_lowest(self._loaded(self._source), transfer or 0), strict=False)
        _fuse_gelu(model)
        return model.train()

    def adapted(self, model: Any, lora: LoraSettings | None) -> nn.Module:
        if lora:
            add_lora(model, lora, model.base_model_prefix, "gpt")
        return cast(nn.Module, model)

    def export(self, folder: Path, lora: LoraSettings | None, head: Sequence[str] = ()) -> None:
        """A model with a `head` has the markers too."""
        if lora:
            with torch.device("meta"):
                outline = self._random()
            about = {"task_type": None if head else "CAUSAL_LM", "base_model_name_or_path": self._source}
            export_lora(folder, outline, lora, outline.base_model_prefix, head, **about)
        config = copy.deepcopy(self.config)
        if head:
            config.marker_ids, config.vocab_size = list(self.markers), self.markers.classify + 1
        config.architectures = [
            needed("transformers", "gpt").MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__
        ]
        config.dtype = torch.float32
        with quiet():
            config.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)
            with suppress(OSError):  # many models have none
                if self._source:  # it lists the tokens that end an answer
                    generation = needed("transformers", "gpt").GenerationConfig.from_pretrained(self._source)
                    generation.to_json_file(folder / "generation_config.json")

    def _random(self) -> Any:
        with quiet():
            return needed("transformers", "gpt").AutoModelForCausalLM.from_config(
                copy.deepcopy(self.config), dtype=torch.float32, trust_remote_code=False
            )

    def _loaded(self, name: str) -> Any:
        model, report = load_pretrained(
            needed("transformers", "gpt").AutoModelForCausalLM,
            name,
            config=copy.deepcopy(self.config),
            dtype=torch.float32,
            output_loading_info=True,
        )
        if lost := sorted(report["missing_keys"]):
            raise OnwardError(
                f"task.model: {len(lost)} tensors, such as {lost[0]}, are missing from {name} and would "
                "start at random. Check that its weights and its config.json belong together."
            )
        return model


def tokens_of(embeddings: nn.Module, output: nn.Module) -> Vocabulary:
    cure = "To keep its tokenizer, give an export of it as task.model in place of init.from."
    return Vocabulary("tokens", [embeddings, output], token_names, cure)


def finished_logits(logits: torch.Tensor, config: Any) -> torch.Tensor:
    """What some models do after their output layer."""
    scale: float = (getattr(config, "logit_scale", None) or 1) / (
        getattr(config, "logits_scaling", None) or 1
    )
    if cap := getattr(config, "final_logit_softcapping", None):
        return (logits * (scale / float(cap))).tanh() * float(cap)
    return logits if scale == 1 else logits * scale


def learn_tokenizer(texts: Iterable[str], size: int) -> str:
    """Byte-level BPE, as JSON. It can spell any text, and the same texts always give the same merges."""
    tokenizers = needed("tokenizers", "gpt")
    by_bytes = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = by_bytes(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=by_bytes.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return str(tokenizer.to_str())


def _with_dropout(config: Any, dropout: float | None) -> Any:
    for name, value in config.to_dict().items() if dropout is not None else ():
        if name.endswith(("dropout", "pdrop", "dropout_prob")) and isinstance(value, int | float):
            setattr(config, name, dropout)
    return config


def _split_as_gpt1_did(encoder: Any) -> None:
    tokenizers = needed("tokenizers", "gpt")
    plain = {"[\u2018\u2019\u00b4]": "'", "[\u201c\u201d]": '"', "[\u2013\u2014\u2015]": "-", "\u2026": "..."}
    replacements = [tokenizers.normalizers.Replace(tokenizers.Regex(old), new) for old, new in plain.items()]
    encoder.normalizer = tokenizers.normalizers.Sequence([*replacements, encoder.normalizer])
    encoder.pre_tokenizer = tokenizers.pre_tokenizers.Split(
        tokenizers.Regex(_GPT1_WORDS), "removed", invert=True
    )


def _lowest(model: Any, blocks: int) -> dict[str, torch.Tensor]:
    """The lowest blocks' weights, and all outside the blocks but the last norm's."""
    count = model.config.num_hidden_layers
    stack = next(m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == count)
    matrices = {p for p in model.parameters() if p.ndim > 1} - {*stack.parameters()}
    chosen = matrices | {*stack[:blocks].parameters()}
    return {name: p for name, p in model.named_parameters(remove_duplicate=False) if p in chosen}


def _fuse_gelu(model: nn.Module) -> None:
    """The same function in one kernel, where transformers spells it out in eight."""
    for module in list(model.modules()):
        if type(getattr(module, "act", None)).__name__ == "NewGELUActivation":
            module.act = nn.GELU(approximate="tanh")
