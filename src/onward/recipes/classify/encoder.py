"""Everything that touches `transformers`: the tokenizer, the model and their exported files."""

import copy
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from onward import OnwardError
from onward.recipes.common import needed
from onward.recipes.common.cache import Arrays, cached_arrays
from onward.recipes.common.checks import TokenCounts
from onward.recipes.common.classes import Classes
from onward.recipes.common.layers import use_fast_dropout
from onward.recipes.common.lora import LoraSettings, add_lora, export_lora
from onward.recipes.common.pretrained import (
    config_fingerprint,
    load_pretrained,
    load_tokenizer,
    quiet,
    unknown_id,
)
from onward.recipes.common.regression import Scale

_TEXTS_AT_ONCE = 4096
# These number their positions from the padding id plus one.
_OFFSET_POSITIONS = {"camembert", "longformer", "mpnet", "roberta", "xlm-roberta"}

_BERT_NORM = "encoder.layer.{last}.attention.output.LayerNorm"
_NORM_AFTER_ATTENTION = {
    "bert": _BERT_NORM,
    "distilbert": "transformer.layer.{last}.sa_layer_norm",
    "roberta": _BERT_NORM,
    "xlm-roberta": _BERT_NORM,
}


class Encoder:
    """A pretrained model, named as on the Hugging Face Hub or by its folder."""

    def __init__(self, name: str, max_length: int | None, pairs: bool, is_pretrained: bool = True) -> None:
        """Unless `is_pretrained`, models start at random and nothing is read after this call."""
        self.name = name
        self._is_pretrained = is_pretrained
        transformers = _import_transformers()
        self._config = load_pretrained(transformers.AutoConfig, name)
        self.fingerprint = config_fingerprint(name)
        self.tokenizer = load_tokenizer(name)
        if self.tokenizer.pad_token_id is None:
            raise OnwardError(f"task.model: {name} has no padding token. Choose an encoder, such as BERT.")
        self.tokenizer.model_max_length = self._checked_length(max_length, pairs)

    @property
    def padding(self) -> tuple[int, Literal["left", "right"]]:
        return self.tokenizer.pad_token_id, self.tokenizer.padding_side

    @property
    def width(self) -> int:
        return int(self._config.hidden_size)

    @property
    def max_length(self) -> int:
        return int(self.tokenizer.model_max_length)

    def counts(self, ids: NDArray[np.int32], columns: list[list[str]], is_pair: bool) -> TokenCounts:
        tokenizer = self.tokenizer
        return TokenCounts(
            ids, unknown_id(tokenizer), lambda i: tokenizer.decode([i], skip_special_tokens=True)
        )

    def tokens(self, columns: list[list[str]]) -> Arrays:
        """The model's inputs for one column of texts or two, end to end, and each example's `lengths`."""
        tokenizer = self.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        key = {
            "texts": columns,
            "tokenizer": backend.to_str()
            if backend
            else [tokenizer.get_vocab(), repr(tokenizer.init_kwargs)],
            "code": [type(tokenizer).__name__, _import_transformers().__version__],
            "inputs": tokenizer.model_input_names,
            "split_special_tokens": tokenizer.split_special_tokens,
            "truncation": [tokenizer.model_max_length, tokenizer.truncation_side],
        }
        return cached_arrays("classify-2", key, lambda: self._tokenise(columns))

    def classifier(
        self, classes: Classes | Scale, bias: Tensor, lora: LoraSettings | None = None
    ) -> nn.Module:
        """The encoder under a head for the classes. A new output layer starts with the given bias."""
        auto_class = _import_transformers().AutoModelForSequenceClassification
        model, new = self._model(auto_class, self._classifier_config(classes))
        name, output = output_layer(model)
        is_trained = f"{name}.weight" not in new and self._config.id2label == dict(enumerate(classes.names))
        if not is_trained:
            _restart(output, bias, std=getattr(self._config, "initializer_range", 0.02))
        skip_unread_tokens(model)
        use_fast_dropout(model)
        if lora:
            add_lora(model, lora, model.base_model_prefix, "classify", _head_of(model))
        return cast(nn.Module, model.train())

    def network(self) -> nn.Module:
        """The encoder alone, for a head that reads every token."""
        if self._config.is_encoder_decoder:
            raise OnwardError(f"task.lstm needs an encoder, such as BERT, and {self.name} has a decoder too.")
        model, _ = self._model(_import_transformers().AutoModel, copy.deepcopy(self._config))
        if pooler := getattr(model, "pooler", None):
            pooler.requires_grad_(False)  # only a context goes through it, and no gradient does
        return cast(nn.Module, model.train())

    def export(
        self, folder: Path, classes: Classes | Scale | None = None, lora: LoraSettings | None = None
    ) -> None:
        """With classes, the config is that of `classifier`; without, that of `network`."""
        with quiet():
            (self._classifier_config(classes) if classes else self._config).save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)
        if classes and lora:
            with quiet(), torch.device("meta"):
                auto_class = _import_transformers().AutoModelForSequenceClassification
                outline = auto_class.from_config(self._classifier_config(classes), trust_remote_code=False)
            about = {"task_type": "SEQ_CLS", "base_model_name_or_path": self.name}
            export_lora(folder, outline, lora, outline.base_model_prefix, _head_of(outline), **about)

    def _model(self, auto_class: Any, config: Any) -> tuple[Any, set[str]]:
        """The model, and the names of the tensors that the pretrained weights did not fill."""
        if not self._is_pretrained:
            with quiet():
                model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
            return model, set(model.state_dict())
        model, report = load_pretrained(
            auto_class,
            self.name,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,  # a head for other classes; the encoder is checked below
            output_loading_info=True,
        )
        new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
        # A checkpoint from masked-language training has no pooler, which is really part of the head.
        if lost := sorted(key for key in new if key.startswith(prefix) and "pooler" not in key.split(".")):
            raise OnwardError(
                f"task.model: {len(lost)} of the encoder's tensors, such as {lost[0]}, are missing from "
                f"{self.name} or have the wrong shape, and would start at random. "
                "Check that its weights and its config.json belong together."
            )
        return model, new

    def _classifier_config(self, classes: Classes | Scale) -> Any:
        classifiers = _import_transformers().MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        if type(self._config) not in classifiers:
            raise OnwardError(f"task.model: transformers has no text classifier for {self.name}.")
        config = copy.deepcopy(self._config)
        config.id2label = dict(enumerate(classes.names))
        config.label2id = {name: index for index, name in enumerate(classes.names)}
        kind = f"{'multi' if classes.multi_label else 'single'}_label_classification"
        config.problem_type = "regression" if isinstance(classes, Scale) else kind
        if isinstance(classes, Scale):
            config.label_mean, config.label_std = classes.mean, classes.std
        config.architectures = [classifiers[type(config)].__name__]
        config.dtype = torch.float32
        return config

    def _checked_length(self, max_length: int | None, pairs: bool) -> int:
        positions = getattr(self._config, "max_position_embeddings", None) or 0
        if self._config.model_type in _OFFSET_POSITIONS:
            positions -= self._config.pad_token_id + 1
        if max_length is None:
            return int(min(self.tokenizer.model_max_length, positions if positions > 0 else 512))
        if 0 < positions < max_length:
            raise OnwardError(
                f"task.max_length is {max_length}, but {self.name} reads at most {positions} tokens."
            )
        shortest = self.tokenizer.num_special_tokens_to_add(pair=pairs) + (2 if pairs else 1)
        if max_length < shortest:
            raise OnwardError(
                f"task.max_length is {max_length}, which leaves no room for text beside the tokenizer's "
                f"markers. It must be at least {shortest}."
            )
        return max_length

    def _tokenise(self, columns: list[list[str]]) -> Arrays:
        # A call leaves its truncation in the tokenizer, which would change cache keys and exported files.
        tokenizer = copy.deepcopy(self.tokenizer)
        parts: dict[str, list[Any]] = {}
        for start in range(0, len(columns[0]), _TEXTS_AT_ONCE):
            texts = [column[start : start + _TEXTS_AT_ONCE] for column in columns]
            with quiet():
                inputs = tokenizer(*texts, truncation=True, return_attention_mask=False)
            for name, rows in {**inputs, "lengths": [map(len, inputs["input_ids"])]}.items():
                parts.setdefault(name, []).append(np.fromiter(chain.from_iterable(rows), np.int32))
        return {name: np.concatenate(arrays) for name, arrays in parts.items()}


def logits_and_embedding(classifier: nn.Module, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The embedding is what the output layer reads."""
    read: list[Tensor] = []
    with output_layer(classifier)[1].register_forward_pre_hook(lambda _, given: read.append(given[0])):
        logits = classifier(**inputs).logits
    if read[0].ndim != 2:
        raise OnwardError("This model's head has no one vector for a text. Leave out task.embeddings.")
    return logits, read[0]


def output_layer(classifier: Any) -> tuple[str, nn.Linear]:
    return [
        (name, layer)
        for name, layer in classifier.named_modules()
        if isinstance(layer, nn.Linear) and not name.startswith(f"{classifier.base_model_prefix}.")
    ][-1]


def _head_of(classifier: Any) -> list[str]:
    """Name the modules that read the encoder's output. A pooler may not have been pretrained."""
    body = classifier.base_model_prefix
    outside = [name for name, part in classifier.named_children() if name != body and [*part.parameters()]]
    return outside + [f"{body}.pooler"] * (getattr(classifier.base_model, "pooler", None) is not None)


@torch.no_grad()
def _restart(output: Any, bias: Tensor, std: float) -> None:
    output.weight.normal_(std=std)
    if output.bias is not None:
        output.bias.copy_(bias)


def _import_transformers() -> Any:
    return needed("transformers", "classify")


def skip_unread_tokens(model: Any) -> None:
    """Leave out work that cannot reach the logits. Does nothing to a model of another kind.

    These models' heads read only the first token, and no token sees another after the last attention. The
    last feed-forward block, two thirds of its layer's arithmetic, is therefore needed for that token alone.
    Hooks do the cutting, so the model's class and `state_dict` stay as `transformers` expects them.
    """
    config = model.config
    if config.model_type not in _NORM_AFTER_ATTENTION or config.chunk_size_feed_forward:
        return
    name = _NORM_AFTER_ATTENTION[config.model_type].format(last=config.num_hidden_layers - 1)
    if norm := dict(model.base_model.named_modules()).get(name):
        norm.register_forward_pre_hook(_first_token)


def _first_token(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, :1]
