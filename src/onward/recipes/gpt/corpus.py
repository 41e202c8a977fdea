"""Plain text, tokenised once into the cache, and cut into windows."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward import OnwardError
from onward.recipes.common.cache import Arrays, cached_arrays, mapped_arrays
from onward.recipes.common.checks import structure_fault
from onward.recipes.common.files import digest_of, read_blocks
from onward.recipes.gpt.backbone import Backbone, learn_tokenizer

_PIECE = 2**14  # characters
_PIECES_AT_ONCE = 64
_FIRST_LINES = 200
_PIECES_TO_LEARN_FROM = 2**13  # about 130 MB, which bounds the memory that counting words takes


class Files:
    """Some plain text files, known to the cache by their content."""

    def __init__(self, paths: Sequence[Path], encoding: str) -> None:
        self.paths, self.encoding = paths, encoding
        self.key = [[digest_of(path) for path in paths], encoding]

    def fault(self) -> str | None:
        cure = "Write the texts alone to a plain file, or for chats set task.mode=chat."
        for path in self.paths:
            lines = [
                piece.removesuffix("\n") for piece in islice(read_blocks(path, self.encoding), _FIRST_LINES)
            ]
            if fault := structure_fault(path, lines, cure):
                return fault
        return None

    @cached_property
    def characters(self) -> int:
        def count() -> Arrays:
            blocks = (block for path in self.paths for block in read_blocks(path, self.encoding))
            return {"characters": np.array([sum(map(len, blocks))])}

        return int(cached_arrays("gpt-characters-2", self.key, count)["characters"][0])


@dataclass(frozen=True)
class Corpus:
    """The characters from `start` to `stop` of some files, laid end to end."""

    files: Files
    start: int = 0
    stop: int = sys.maxsize

    @property
    def characters(self) -> int:
        return min(self.stop, self.files.characters) - self.start

    def tokenizer(self, size: int) -> str:
        def learn() -> Arrays:
            every = max(1, self.characters // (_PIECE * _PIECES_TO_LEARN_FROM))
            pieces = (text for text, _ in islice(self._pieces(), 0, None, every))
            return {"json": np.frombuffer(learn_tokenizer(pieces, size).encode(), np.uint8)}

        return cached_arrays("gpt-bpe-2", [self._key, size], learn)["json"].tobytes().decode()

    def windows(self, backbone: Backbone, context: int) -> "Windows":
        """Each file begins with the end-of-text token, if the model has one."""
        opening = [] if (end := backbone.tokenizer.eos_token_id) is None else [end]
        dtype = np.uint16 if backbone.encoder.get_vocab_size() <= 2**16 else np.uint32

        def tokenise() -> Iterator[Arrays]:
            pieces = self._pieces()
            while batch := list(islice(pieces, _PIECES_AT_ONCE)):
                for (_, opens), ids in zip(batch, backbone.encode([text for text, _ in batch]), strict=True):
                    yield {"tokens": np.array(opening * opens + ids, dtype)}

        mapped = mapped_arrays("gpt-tokens-1", [self._key, backbone.encoder.to_str(), opening], tokenise)
        if len(mapped.arrays.get("tokens", ())) < 2:
            raise OnwardError(
                f"{self.files.paths[0]} has no text to learn from or to score. Give a longer file."
            )
        known_by = mapped.fingerprint + backbone.fingerprint
        return Windows(mapped.arrays["tokens"], context, self.characters, known_by, backbone.encoder)

    @property
    def _key(self) -> object:
        return [self.files.key, self.start, self.stop]

    def _pieces(self) -> Iterator[tuple[str, bool]]:
        """Each with whether it opens a file. They are cut before a space, where tokens end anyway."""
        passed = 0
        for path in self.files.paths:
            rest, opens = "", True
            for block in read_blocks(path, self.files.encoding):
                rest += block[max(0, self.start - passed) : max(0, self.stop - passed)]
                passed += len(block)
                while len(rest) > _PIECE:
                    cut = max(rest.rfind(" ", 0, _PIECE), 0) or max(rest.rfind("\n", 0, _PIECE), 0) or _PIECE
                    yield rest[:cut], opens
                    rest, opens = rest[cut:], False
                if passed >= self.stop:
                    break
            if rest:
                yield rest, opens


class Windows:
    """Neighbours share one token, so that each token but the very first is predicted once."""

    def __init__(
        self, tokens: np.ndarray, context: int, characters: int, fingerprint: str, encoder: Any
    ) -> None:
        self._encoder = encoder
        self.tokens, self._context, self.fingerprint = tokens, context, fingerprint
        self._characters_per_token = characters / (len(tokens) - 1)

    def __len__(self) -> int:
        return -(-(len(self.tokens) - 1) // self._context)

    def __getitem__(self, index: int) -> tuple[Tensor, float]:
        """The tokens, and the share of the corpus's characters that their targets stand for."""
        start = range(len(self))[index] * self._context
        tokens = self.tokens[start : start + self._context + 1]
        return torch.from_numpy(tokens.astype(np.int64)), (len(tokens) - 1) * self._characters_per_token

    def describe(self, index: int) -> str:
        tokens, first = self[index][0].tolist(), index * self._context
        text = self._encoder.decode(tokens, skip_special_tokens=False)
        return f"tokens {first:,} to {first + len(tokens) - 1:,}: {text}"
