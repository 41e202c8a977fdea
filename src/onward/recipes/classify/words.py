"""Fixed word vectors in an encoder's place: how a text becomes words, and words become vectors."""

import json
import unicodedata
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from onward import OnwardError
from onward.recipes.classify.vec_file import read_vectors
from onward.recipes.common.cache import Arrays, fingerprint
from onward.recipes.common.checks import TokenCounts
from onward.toolkit import json_list

# The files list words by frequency. These are kept for the texts to come, beside the training data's own.
COMMON_WORDS = 50_000
_UNKNOWN = 0
_FILE = "words.json"
word_names = json_list(_FILE, "words")


class WordVectors:
    padding: tuple[int, Literal["right"]] = (_UNKNOWN, "right")

    def __init__(self, words: list[str], vectors: NDArray[np.float32], max_length: int | None) -> None:
        self._ids = {word: index for index, word in enumerate(words, start=1)}
        self._vectors = vectors
        self.max_length = max_length or 512
        self.width = vectors.shape[1]
        self.fingerprint = fingerprint({"vectors": vectors})

    @classmethod
    def read(cls, path: Path, training_texts: Iterable[str], max_length: int | None) -> Self:
        used = {word for text in training_texts for word in split_words(text)}
        used |= {word.lower() for word in used}
        words, vectors = read_vectors(path, used, COMMON_WORDS)
        if used.isdisjoint(words):
            raise OnwardError(
                f"task.vectors: {path} has none of the training data's words. Is it for their language?"
            )
        return cls(words, vectors, max_length)

    @classmethod
    def reopen(cls, folder: Path, max_length: int | None) -> Self:
        """The vectors themselves come with the model's weights."""
        saved = json.loads((folder / _FILE).read_bytes())
        return cls(saved["words"], np.zeros((len(saved["words"]), saved["width"]), np.float32), max_length)

    def export(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps({"width": self.width, "words": list(self._ids)}))

    def tokens(self, columns: list[list[str]]) -> Arrays:
        rows = [self._row(*texts) for texts in zip(*columns, strict=True)]
        return {
            "input_ids": np.fromiter(chain.from_iterable(rows), np.int32),
            "lengths": np.fromiter(map(len, rows), np.int32),
        }

    def counts(self, ids: NDArray[np.int32], columns: list[list[str]], is_pair: bool) -> TokenCounts:
        """The unknown word's id also parts a pair, and stands for an empty text."""
        fillers = len(columns[0]) if is_pair else sum(not text.strip() for text in chain(*columns))
        return TokenCounts(ids, _UNKNOWN, ["", *self._ids].__getitem__, fillers)

    def network(self) -> nn.Module:
        return _Lookup(torch.from_numpy(np.pad(self._vectors, ((1, 0), (0, 0)))))

    def _row(self, text: str, second: str | None = None) -> list[int]:
        ids = self._word_ids(text)
        if second is not None:
            # A vector of zeros parts a pair, and the longer half is cut first.
            others, room = self._word_ids(second), self.max_length - 1
            ids = [*ids[: max(room // 2, room - len(others))], _UNKNOWN, *others]
        return ids[: self.max_length] or [_UNKNOWN]

    def _word_ids(self, text: str) -> list[int]:
        return [self._ids.get(word) or self._ids.get(word.lower(), _UNKNOWN) for word in split_words(text)]


def split_words(text: str) -> list[str]:
    """Each punctuation mark and symbol is a word. A regex's \\w would tear Hindi and Thai words apart."""
    letters = unicodedata.normalize("NFC", text)
    return "".join(f" {c} " if unicodedata.category(c)[0] in "PS" else c for c in letters).split()


class _Encoded(NamedTuple):
    last_hidden_state: Tensor
    pooler_output: Tensor


class _Lookup(nn.Module):
    def __init__(self, table: Tensor) -> None:
        super().__init__()
        # A parameter and not a buffer, so that checkpoint.leave_out_frozen can leave it out.
        self.vectors = nn.Parameter(table, requires_grad=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> _Encoded:
        vectors = self.vectors[input_ids]
        return _Encoded(vectors, vectors.sum(dim=1) / attention_mask.sum(dim=1, keepdim=True))
