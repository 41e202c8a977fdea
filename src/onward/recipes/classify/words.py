"""Fixed word vectors in an encoder's place: how a text becomes words, and words become vectors.

The vectors are read as fastText, word2vec and GloVe write them in text: a word and its numbers on each line.
"""

import codecs
import json
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from onward import OnwardError
from onward.recipes.common.cache import Arrays, cached_arrays, fingerprint, hash_file
from onward.recipes.common.checks import TokenCounts
from onward.recipes.common.files import MAX_LINE, open_bounded, place, too_long
from onward.toolkit import json_list

# The files list words by frequency. These are kept for the texts to come, beside the training data's own.
COMMON_WORDS = 50_000
_UNKNOWN = 0
_FILE = "words.json"
word_names = json_list(_FILE, "words")

_FORMAT = "task.vectors should be UTF-8 text with a word and its numbers on each line, separated by spaces."


class WordVectors:
    """Turn texts into word ids and look up their fixed vectors, with the interface of `Encoder`."""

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
    """The part of a `transformers` encoder's output that the LSTM head reads."""

    last_hidden_state: Tensor
    pooler_output: Tensor


class _Lookup(nn.Module):
    """Look up each word's vector, in an encoder's place."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        # A parameter and not a buffer, so that checkpoint.leave_out_frozen can leave it out.
        self.vectors = nn.Parameter(table, requires_grad=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> _Encoded:
        vectors = self.vectors[input_ids]
        return _Encoded(vectors, vectors.sum(dim=1) / attention_mask.sum(dim=1, keepdim=True))


def read_vectors(path: Path, wanted: Collection[str], first: int) -> tuple[list[str], NDArray[np.float32]]:
    """The file's `first` words and any later ones that are `wanted`. No others are held in memory."""
    try:
        with path.open("rb") as file:  # as it is packed: unpacking would slow every start
            digest = hash_file(file)
    except OSError as error:
        raise OnwardError(f"task.vectors: cannot read {path}: {error.strerror}.") from error
    key = [digest, sorted(wanted), first]
    arrays = cached_arrays("vectors-2", key, lambda: _parse(path, {word.encode() for word in wanted}, first))
    return arrays["words"].tobytes().decode().split("\n"), arrays["vectors"]


def _parse(path: Path, wanted: set[bytes], first: int) -> Arrays:
    lines = _lines(path)
    top_line, top = next(lines, (1, []))
    has_count = len(top) == 2 and all(field.isdigit() and len(field) < 19 for field in top)
    width = int(top[1]) if has_count else len(top) - 1
    if width < 1 or not _is_number(top[-1]):
        raise OnwardError(f"{place(path, top_line)} holds no vector. {_FORMAT}")

    words: dict[bytes, None] = {}
    numbers, found = bytearray(), 0
    for line, fields in lines if has_count else chain([(top_line, top)], lines):
        found += 1
        word, extra = fields[0], len(fields) - 1 - width
        if extra > 0 and not _is_number(fields[extra]):
            continue  # GloVe has a few words with spaces, which no text's words can equal
        if extra:
            raise OnwardError(
                f"{place(path, line)} has {len(fields) - 1} numbers after its word, where line {top_line} "
                f"calls for {width}. Mend or remove the line, or download the file again."
            )
        if (found <= first or word in wanted) and word not in words:
            numbers += _vector(fields, place(path, line)).tobytes()
            words[word] = None
    if has_count and found != int(top[0]):
        raise OnwardError(
            f"{place(path, top_line)} announces {int(top[0]):,} words, but the file has {found:,}. "
            "Download it again, or remove that line if the file was changed on purpose."
        )
    return {
        "words": np.frombuffer(b"\n".join(words), np.uint8),
        "vectors": np.frombuffer(numbers, np.float32).reshape(len(words), width),
    }


def _lines(path: Path) -> Iterator[tuple[int, list[bytes]]]:
    """As bytes, which split at ASCII spaces only: fastText has words with a no-break space in them."""
    with open_bounded(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), b""), start=1):
            if b"\r" in line.strip() or (number <= 2 and b"\0" in line):
                raise OnwardError(
                    f"{place(path, number)} is not a line of text with a line feed at its end. {_FORMAT}"
                )
            if len(line) == MAX_LINE:
                raise too_long(path, number, MAX_LINE)
            if fields := line.removeprefix(codecs.BOM_UTF8).split():
                yield number, fields


def _vector(fields: list[bytes], where: str) -> NDArray[np.float32]:
    try:
        fields[0].decode()
        with np.errstate(over="ignore"):
            vector = np.array([float(field) for field in fields[1:]], np.float32)
    except UnicodeDecodeError:
        raise OnwardError(f"{where} is not UTF-8. {_FORMAT}") from None
    except ValueError:
        odd = next(field for field in fields[1:] if not _is_number(field))[:40].decode(errors="replace")
        raise OnwardError(f"{where}: {odd!r} is not a number such as -0.25. {_FORMAT}") from None
    if not np.isfinite(vector).all():
        raise OnwardError(f"{where} has a number that is not finite. Mend or remove the line.")
    return vector


def _is_number(field: bytes) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True
