"""Line-aligned files, binarised once into the cache."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onward import OnwardError
from onward.recipes.common.cache import Arrays, fingerprint, mapped_arrays
from onward.recipes.common.checks import TokenCounts
from onward.recipes.common.files import place
from onward.recipes.common.summaries import counted, if_any
from onward.recipes.translate.alignment import alignment_fault, file_fault, order_fault
from onward.recipes.translate.files import TextFile, read_weights
from onward.recipes.translate.settings import TranslateSettings
from onward.recipes.translate.vocabulary import UNKNOWN, Languages, Vocabulary

_LINES_AT_ONCE = 4096


class Pair(NamedTuple):
    """Ids come without the end token."""

    source: NDArray[Any]
    spellings: list[str] | None
    target: NDArray[Any] | None = None
    weight: float = 1.0
    reference: str | None = None
    beam: int = 0
    """For scoring. 0 leaves BLEU out."""


class Side:
    """One file's ids, and for each line a text if one is wanted: its "pieces", or the "plain" line."""

    def __init__(self, file: TextFile, vocabulary: Vocabulary, text: str | None) -> None:
        def binarise() -> Iterator[Arrays]:
            lines, ids_before, bytes_before = file.lines(), 0, 0
            yield {"ids": np.zeros(0, dtype), "bytes": np.zeros(0, np.uint8)} | dict.fromkeys(
                ("id_ends", "byte_ends"), np.zeros(1, np.int64)
            )
            while batch := list(islice(lines, _LINES_AT_ONCE)):
                rows = vocabulary.split(batch)
                ids = np.array(vocabulary.ids(chain.from_iterable(rows)), dtype)
                yield {"ids": ids, "id_ends": ids_before + np.cumsum(list(map(len, rows)))}
                ids_before += len(ids)
                if text:
                    texts = map(" ".join, rows) if text == "pieces" else map(vocabulary.plain, batch)
                    encoded = [each.encode() for each in texts]
                    joined = np.frombuffer(b"".join(encoded), np.uint8)
                    yield {"bytes": joined, "byte_ends": bytes_before + np.cumsum(list(map(len, encoded)))}
                    bytes_before += len(joined)

        dtype = np.uint16 if len(vocabulary) <= 2**16 else np.uint32
        key = [file.digest, file.encoding, vocabulary.fingerprint, text]
        self._arrays, self.fingerprint = mapped_arrays("translate-ids-1", key, binarise)
        self.path, self.vocabulary, self.has_text = file.path, vocabulary, bool(text)
        self.lengths = np.diff(self._arrays["id_ends"])

    def counts(self, lines: NDArray[Any] | None = None) -> TokenCounts:
        ids = self._arrays["ids"]
        if lines is not None and self.lengths[lines].sum() < len(ids):
            ids = ids[np.isin(np.arange(len(self.lengths)), lines).repeat(self.lengths)]
        return TokenCounts(ids, UNKNOWN, self.vocabulary.pieces.__getitem__)

    def unknown_share(self) -> float:
        """Of the first million tokens."""
        return float((self._arrays["ids"][: 10**6] == UNKNOWN).mean())

    def ids(self, line: int) -> NDArray[Any]:
        return self._arrays["ids"][slice(*self._arrays["id_ends"][line : line + 2])]

    def text(self, line: int) -> str:
        return self._arrays["bytes"][slice(*self._arrays["byte_ends"][line : line + 2])].tobytes().decode()

    def pieces(self, line: int) -> list[str] | None:
        return self.text(line).split(" ")[: self.lengths[line]] if self.has_text else None


class Pairs:
    """A data set of the sentence pairs in two line-aligned files."""

    def __init__(
        self, split: str, files: list[TextFile], settings: TranslateSettings, languages: Languages, also: str
    ) -> None:
        """`also` goes into the fingerprint."""
        source, target = files
        self._beam = {"train": 0, "valid": settings.valid_beam, "test": settings.beam}[split]
        self._source = _source_side(source, settings, languages)
        self._target = Side(target, languages.target, "plain" if self._beam else None)
        count = _common_count(self._source, self._target)
        weights = settings.weights if split == "train" else None
        self._weights = read_weights(TextFile(Path(weights), settings.encoding), count) if weights else None
        self._lines, skipped = _valid_lines([self._source, self._target], count, settings)
        for side in (self._source, self._target):
            if split == "train" and (share := side.unknown_share()) > 0.5:
                raise OnwardError(
                    f"{share:.0%} of the tokens in {side.path} are not in its vocabulary. Raise "
                    "task.vocabulary, or check task.vocabulary_from."
                )
        lengths = np.stack([side.lengths[self._lines] for side in (self._source, self._target)], axis=1)
        self.lengths = lengths.max(1) + 1
        self._take_note(split, files, settings, lengths, skipped)
        known_by = [self._source.fingerprint, self._target.fingerprint, languages.fingerprint, also]
        content = {"known_by": np.array(known_by), "lines": self._lines}
        self.fingerprint = fingerprint(
            content | ({} if self._weights is None else {"weights": self._weights})
        )

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Pair:
        line, source, target = self._lines[index], self._source, self._target
        weight = 1.0 if self._weights is None else float(self._weights[line])
        reference = target.text(line) if self._beam else None
        return Pair(source.ids(line), source.pieces(line), target.ids(line), weight, reference, self._beam)

    def describe(self, index: int) -> str:
        """The texts are those that the model sees, with <unk> for what is not in the vocabulary."""
        line = self._lines[index]
        source, target = (side.vocabulary.text(side.ids(line)) for side in (self._source, self._target))
        return f"{place(self._source.path, line + 1)}: {source} -> {target}"

    def _take_note(
        self,
        split: str,
        files: list[TextFile],
        settings: TranslateSettings,
        lengths: NDArray[Any],
        skipped: list[str],
    ) -> None:
        source, target = sides = self._source, self._target
        counts = [side.counts(self._lines) for side in sides]
        faults = [
            *map(file_fault, files),
            order_fault(split, files, settings),
            None if settings.characters else counts[0].fault(source.path, is_scored=True),
            counts[1].fault(target.path, is_scored=True),
            alignment_fault(files, self._lines, lengths),
        ]
        if self._weights is not None and not self._weights[self._lines].any():
            faults.append(f"Every weight in {settings.weights} is 0, so nothing is learnt. Check that file.")
        settings.note_texts(
            split,
            f"{source.path.name} to {target.path.name}, {counted(len(self), 'pair')}",
            skipped,
            faults,
            tokens=f"{counts[0]} to {counts[1]}",
            vocabularies=" and ".join(f"{len(side.vocabulary):,}" for side in sides) * (split == "train"),
            weights=Path(settings.weights).name if settings.weights and split == "train" else "",
            example=self.describe(0),
        )


class Sources:
    """The lines to translate. None is left out, so that the answers line up with the file."""

    def __init__(self, file: TextFile, settings: TranslateSettings, languages: Languages) -> None:
        self._side, self._most = _source_side(file, settings, languages), settings.max_length
        cut = []
        if len(long := np.flatnonzero(self._side.lengths > self._most)):
            if settings.invalid == "error":
                raise _too_long(self._side, long[0], self._most, "translate only its beginning")
            cut = if_any(len(long), "line", f"cut at {self._most} tokens, the first on line {long[0] + 1:,}")
        self.lengths = np.minimum(self._side.lengths, self._most) + 1
        counts = self._side.counts()
        settings.note_texts(
            "input",
            f"{file.path.name}, {counted(len(self), 'line')}",
            cut,
            [file_fault(file), None if settings.characters else counts.fault(file.path, is_scored=False)],
            tokens=str(counts),
            example=languages.source.text(self._side.ids(0)) if len(self) else "",
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Pair:
        pieces = self._side.pieces(range(len(self))[index])
        return Pair(self._side.ids(index)[: self._most], pieces and pieces[: self._most])


def _source_side(file: TextFile, settings: TranslateSettings, languages: Languages) -> Side:
    is_spelt = settings.characters or settings.ensemble  # another model may read characters
    return Side(file, languages.source, "pieces" if is_spelt else None)


def _common_count(source: Side, target: Side) -> int:
    """Empty lines at the very end, as editors leave them, do not count."""
    filled = max(len(np.trim_zeros(side.lengths, "b")) for side in (source, target))
    if filled > min(len(source.lengths), len(target.lengths)):
        raise OnwardError(
            f"{source.path} has {len(source.lengths):,} lines and {target.path} has {len(target.lengths):,}. "
            "Line N of one must translate line N of the other."
        )
    return filled


def _valid_lines(
    sides: Sequence[Side], count: int, settings: TranslateSettings
) -> tuple[NDArray[np.int64], list[str]]:
    """Also says in words which were left out."""
    lengths = np.stack([side.lengths[:count] for side in sides], axis=1)
    is_empty, is_long = lengths == 0, lengths > settings.max_length
    is_bad = (is_empty | is_long).any(1)
    if is_bad.all():
        raise OnwardError(
            f"{sides[0].path} has no pair of 1 to {settings.max_length} tokens. Check the files."
        )
    skipped = []
    if is_bad.any():
        line, which = np.argwhere(is_empty | is_long)[0]
        if settings.invalid == "error" and is_long[line, which]:
            raise _too_long(sides[which], line, settings.max_length, "leave such pairs out")
        if settings.invalid == "error":
            raise OnwardError(
                f"{place(sides[which].path, line + 1)} is empty. Remove the line from both files, or set "
                "task.invalid=skip to leave such pairs out."
            )
        empty = is_empty.any(1).sum()
        kinds = f"({empty:,} empty, {is_bad.sum() - empty:,} too long), the first on line {line + 1:,}"
        skipped = if_any(int(is_bad.sum()), "pair", kinds)
    return np.flatnonzero(~is_bad), skipped


def _too_long(side: Side, line: int, most: int, skipping: str) -> OnwardError:
    return OnwardError(
        f"{place(side.path, line + 1)} has {side.lengths[line]} tokens, and task.max_length is {most}. "
        f"Raise that, or set task.invalid=skip to {skipping}."
    )
