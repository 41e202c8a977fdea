"""The vocabularies of the two sides: learnt, given, or taken from an earlier run."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from onward import OnwardError
from onward.recipes.common.cache import Arrays, cached_arrays, hash_json
from onward.recipes.translate.files import TextFile
from onward.recipes.translate.settings import TranslateSettings
from onward.recipes.translate.vocabulary import Vocabulary, commonest_words, learn_subwords
from onward.toolkit import ASSETS, ReadFile

_LINES_TO_LEARN_FROM = 1_000_000  # up to twice as many are sampled, which bounds the memory


class Languages(NamedTuple):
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
