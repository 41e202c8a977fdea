"""From text to pieces and ids, and back."""

import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash

from onward import OnwardError
from onward.recipes.common import needed
from onward.recipes.common.cache import Arrays, cached_arrays, hash_json
from onward.recipes.translate.files import TextFile
from onward.recipes.translate.settings import TranslateSettings
from onward.toolkit import ASSETS, ReadFile

PAD, END, UNKNOWN = 0, 1, 2
RESERVED = ("<pad>", "</s>", "<unk>")
_LARGEST_FILE = 2**27  # bytes
_JOINT = re.compile(r"@@( |$)")

_LINES_TO_LEARN_FROM = 1_000_000  # up to twice as many are sampled, which bounds the memory


class Vocabulary:
    """Turn one language's text into ids, and back."""

    def __init__(self, pieces: Sequence[str], model: bytes | None = None) -> None:
        """`model` is SentencePiece's. Without one, text is split at white space."""
        self.pieces, self._model = [*RESERVED, *pieces], model
        # Without the reserved ones, so that a text that spells "</s>" stays text.
        self._ids = {piece: number for number, piece in enumerate(pieces, start=len(RESERVED))}
        self.fingerprint = xxhash.xxh3_128_hexdigest(json.dumps(self.pieces).encode() + (model or b""))

    def __len__(self) -> int:
        return len(self.pieces)

    @property
    def has_subwords(self) -> bool:
        return bool(self._model)

    @classmethod
    def of_model(cls, model: bytes) -> Self:
        cutter = _cutter(model)
        real = (i for i in range(len(cutter)) if not (cutter.is_control(i) or cutter.is_unknown(i)))
        return cls([cutter.id_to_piece(i) for i in real], model)

    @classmethod
    def read(cls, path: Path, encoding: str | None) -> Self:
        """A SentencePiece `.model`, the `.json` of `write`, or a dictionary with a word on each line."""
        try:
            if path.suffix.lower() in (".model", ".spm"):
                return cls.of_model(_whole(path))
            if path.suffix.lower() == ".json":
                return cls([str(piece) for piece in json.loads(_whole(path))["words"]])
        except (OSError, RuntimeError, ValueError, KeyError, TypeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is damaged or of another kind"
            raise OnwardError(
                f"The vocabulary {path} cannot be read: {reason}. Give a SentencePiece .model, a dictionary "
                "with a word on each line, or a run or export of this recipe."
            ) from None
        lines = (tidied(line).split() for line in TextFile(path, encoding).lines())
        if not (words := list(dict.fromkeys(cells[0] for cells in lines if cells))):
            raise OnwardError(f"The vocabulary {path} is empty. Put a word on each line.")
        return cls(words)

    def write(self, stem: Path) -> None:
        if self._model:
            stem.with_suffix(".model").write_bytes(self._model)
        else:
            stem.with_suffix(".json").write_text(json.dumps({"words": self.pieces[len(RESERVED) :]}))

    def split(self, lines: list[str]) -> list[list[str]]:
        if self._model:
            return list(self._cutter.encode(list(map(tidied, lines)), out_type=str, num_threads=1))
        return [tidied(line).split() for line in lines]

    def ids(self, pieces: Iterable[str]) -> list[int]:
        return [self._ids.get(piece, UNKNOWN) for piece in pieces]

    def text(self, ids: Iterable[int]) -> str:
        pieces = [self.pieces[number] for number in ids]
        return (
            " ".join(self._cutter.decode_pieces(pieces).split())
            if self._model
            else self.plain(" ".join(pieces))
        )

    def plain(self, line: str) -> str:
        """A line of the user's file as a reader would see it: subwords that came split are joined."""
        return tidied(line) if self._model else _JOINT.sub("", tidied(line))

    def id_of_word(self, word: str) -> int | None:
        """None unless the word is one piece. `<unk>` names the unknown one."""
        if word == RESERVED[UNKNOWN]:
            return UNKNOWN
        (pieces,) = self.split([word])
        return self._ids.get(pieces[0] if len(pieces) == 1 else word)

    @cached_property
    def _cutter(self) -> Any:
        return _cutter(self._model or b"")


def tidied(line: str) -> str:
    """One spelling for each accent and each run of white space. Files joined with cat keep their marks."""
    return " ".join(unicodedata.normalize("NFC", line.removeprefix("\ufeff")).split())


def commonest_words(lines: Iterable[str], size: int) -> list[str]:
    counts = Counter(word for line in lines for word in tidied(line).split())
    return [word for word, _ in counts.most_common(size - len(RESERVED))]


def learn_subwords(lines: list[str], size: int) -> bytes:
    """SentencePiece's BPE, which gives the same model for the same lines."""
    model = io.BytesIO()
    try:
        needed("sentencepiece", "translate").SentencePieceTrainer.train(
            sentence_iterator=map(tidied, lines),
            model_writer=model,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",  # the default rewrites signs that a translation needs
            num_threads=1,
            minloglevel=2,
        )
    except RuntimeError:
        raise OnwardError(
            f"{size} subwords cannot be learnt from the training text. It may have more distinct characters "
            "than that, or no line under 4 kB. Raise task.vocabulary, or put each sentence on its own line."
        ) from None
    return model.getvalue()


def _whole(path: Path) -> bytes:
    if path.stat().st_size > _LARGEST_FILE:
        raise OnwardError(
            f"The vocabulary {path} is larger than the limit of {_LARGEST_FILE:,} bytes. "
            "Check that it is the right file."
        )
    with open(path, "rb") as file:
        return file.read(_LARGEST_FILE)  # a pipe has no size


def _cutter(model: bytes) -> Any:
    cutter = needed("sentencepiece", "translate").SentencePieceProcessor()
    cutter.LoadFromSerializedProto(model)
    return cutter


class Languages(NamedTuple):
    """The vocabularies of the two sides: learnt, given, or taken from an earlier run."""

    source: Vocabulary
    target: Vocabulary

    @classmethod
    def choose(cls, settings: TranslateSettings, train: list[TextFile]) -> Self:
        given = settings.vocabulary_from or next(iter(settings.members), None)
        if not given:
            if settings.shared_vocabulary:
                return cls(shared := _learnt(train, settings), shared)
            return cls(*(_learnt([file], settings) for file in train))
        paths = [Path(path) for path in (given if isinstance(given, list) else [given])]
        if len(paths) > 2:
            raise OnwardError(
                "task.vocabulary_from takes a folder, one file for both sides, or [SOURCE,TARGET]."
            )
        if len(paths) == 1 and not paths[0].is_file():
            languages = cls.stored_in(paths[0])
        else:
            languages = cls(*(Vocabulary.read(path, settings.encoding) for path in (paths[0], paths[-1])))
        for member in settings.members:
            if cls.stored_in(Path(member)).fingerprint != languages.fingerprint:
                raise OnwardError(
                    f"{member} has another vocabulary than {paths[0]}. Train all of task.members with the "
                    "same task.vocabulary_from."
                )
        return languages

    @classmethod
    def stored_in(cls, folder: Path) -> Self:
        """`folder` is a run or an export."""
        for directory in (folder / ASSETS, folder):
            sides = [[directory / f"{side}{kind}" for kind in (".model", ".json")] for side in cls._fields]
            if len(found := [path for paths in sides for path in paths if path.is_file()]) == 2:
                return cls(*(Vocabulary.read(path, None) for path in found))
        raise OnwardError(
            f"{folder} {'holds no vocabularies' if folder.exists() else 'does not exist'}. "
            "Name a run or an export of the translate recipe."
        )

    def write(self, folder: Path) -> None:
        for side, vocabulary in self._asdict().items():
            vocabulary.write(folder / side)

    def contradicted(self, settings: TranslateSettings) -> list[str]:
        """The settings for learning a vocabulary that could not have given these."""
        fits = {
            "tokens": all(side.has_subwords == (settings.tokens == "subwords") for side in self),
            "vocabulary": max(map(len, self)) <= settings.vocabulary,
            "shared_vocabulary": self.are_shared == settings.shared_vocabulary,
        }
        return [name for name, does_fit in fits.items() if not does_fit]

    @property
    def are_shared(self) -> bool:
        return self.source.pieces == self.target.pieces

    @property
    def fingerprint(self) -> str:
        """Of what each id stands for."""
        return hash_json([side.pieces for side in self])


def piece_names(side: str, read: ReadFile) -> list[str] | None:
    """What the ids of "source" or "target" stand for, from the files of `Languages.write`."""
    if model := read(f"{side}.model"):
        return Vocabulary.of_model(model).pieces
    return Vocabulary(json.loads(words)["words"]).pieces if (words := read(f"{side}.json")) else None


def _learnt(files: list[TextFile], settings: TranslateSettings) -> Vocabulary:
    def lines() -> Iterator[str]:
        return (line for file in files for line in file.lines())

    def learn() -> Arrays:
        if not (count := sum(bool(line.strip()) for line in lines())):
            raise OnwardError(f"{files[0].path} holds no text. Check that it is the right file.")
        if settings.tokens == "words":
            content = json.dumps(commonest_words(lines(), settings.vocabulary)).encode()
        else:
            sample = islice(lines(), 0, None, max(1, count // _LINES_TO_LEARN_FROM))
            content = learn_subwords(list(sample), settings.vocabulary)
        return {"content": np.frombuffer(content, np.uint8)}

    key = [[file.digest for file in files], settings.encoding, settings.tokens, settings.vocabulary]
    content = cached_arrays("translate-vocabulary-2", key, learn)["content"].tobytes()
    return Vocabulary(json.loads(content)) if settings.tokens == "words" else Vocabulary.of_model(content)
