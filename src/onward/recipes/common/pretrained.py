"""Loads a model, a config or a tokenizer with `transformers`, without its chatter or its tracebacks."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onward import OnwardError
from onward.recipes.common.cache import hash_json
from onward.toolkit import ReadFile


def load_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    """`name` is what `task.model` holds: a name on the Hugging Face Hub, or a folder."""
    source = Path(os.path.expanduser(name))
    if not source.is_dir() and (name.startswith(("/", ".", "~")) or source.exists()):
        raise OnwardError(f"task.model: {name} is not a folder. Give a model's folder or its Hub name.")
    if (source / "adapter_config.json").is_file() and not (source / "config.json").is_file():
        raise OnwardError(
            f"task.model: {name} is an adapter. Give its base model, or an export made with --merge."
        )
    try:
        with quiet():
            return auto_class.from_pretrained(
                str(source) if source.is_dir() else name, trust_remote_code=False, **options
            )
    except Exception as error:  # the Hub client, safetensors and tokenizers each raise their own
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise OnwardError(
            f"task.model: cannot load {name}: {reason}\n"
            "Give the name of a model on the Hugging Face Hub, or a folder written by save_pretrained."
        ) from error


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    tokenizer = load_pretrained(AutoTokenizer, name)
    # Without its files, transformers builds a tokenizer that reads every word as unknown.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise OnwardError(f"task.model: {name} has no tokenizer files. Save the tokenizer beside the model.")
    return tokenizer


def config_fingerprint(name: str) -> str:
    """Of config.json as it is written, so that an edit shows and another version of transformers does not."""
    from transformers import PretrainedConfig

    with quiet():
        written, _ = PretrainedConfig.get_config_dict(os.path.expanduser(name))
    return hash_json({k: v for k, v in written.items() if k[:1] != "_" and k != "transformers_version"})


def unknown_id(tokenizer: Any) -> int | None:
    """None for a byte-level tokenizer, which names its end-of-text token in that place."""
    return None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id


def token_names(read: ReadFile, folders: tuple[str, ...] = ("",)) -> list[str] | None:
    """The tokens in the order of their ids, from the files of a saved tokenizer. An unused id is empty."""
    for folder in folders:
        if content := read(f"{folder}tokenizer.json"):
            saved = json.loads(content)
            ids = saved["model"]["vocab"]  # a unigram model lists each piece with its score
            ids = ids if isinstance(ids, dict) else {piece: i for i, (piece, _) in enumerate(ids)}
            ids |= {token["content"]: token["id"] for token in saved.get("added_tokens", ())}
        elif content := read(f"{folder}vocab.json"):
            ids = json.loads(content)
        elif content := read(f"{folder}vocab.txt"):
            return content.decode().replace("\r\n", "\n").removesuffix("\n").split("\n")
        else:
            continue
        names = {number: token for token, number in ids.items()}
        return [names.get(number, "") for number in range(len(names))]
    return None


@contextmanager
def quiet() -> Iterator[None]:
    from transformers import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
