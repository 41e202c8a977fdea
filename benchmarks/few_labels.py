"""Compares pre-training with scratch and with logistic regression, on few labels and on more.

ONWARD_DATA=data python benchmarks/few_labels.py ehr runs/few-ehr
ONWARD_DATA=data python benchmarks/few_labels.py spectrogram runs/few-eeg

A seed draws the labelled examples, which are the same for all three methods. Both networks try the same
candidates. At each size, a method's candidate is the one with the best mean validation score, and that one
alone is scored on the test split. `--valid` stops before that, and prints the table for the validation split.
"""

import argparse
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import scipy.signal
import torch
from omegaconf import OmegaConf
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import onward
from killing import EXAMPLES
from onward.recipes.ehr import Ehr
from onward.recipes.spectrogram import Spectrogram
from onward.recipes.spectrogram.settings import Design

SEEDS = range(5)
PENALTIES = (0.01, 0.1, 1, 10, 100)

Settings = dict[str, Any]
Fitted = tuple[float, Callable[[], float]]
"""A model's validation score, and what gives its test score."""


class NoTest:
    """Keeps the test split from the trainer, which would score every candidate on it."""

    def data(self, split: str) -> Any:
        return None if split == "test" else super().data(split)


class EhrWithNoTest(NoTest, Ehr):
    pass


class EhrWithShuffledLabels(EhrWithNoTest):
    """A control, since a model that has learnt nothing from its labels may still rank the patients."""

    def data(self, split: str) -> Any:
        examples = super().data(split)
        if split == "train":
            labels = np.random.RandomState(self.train_seed).permutation(examples.histories.labels)
            examples.histories = replace(examples.histories, labels=labels)
        return examples


class SpectrogramWithNoTest(NoTest, Spectrogram):
    pass


def example(name: str, **task: Any) -> Settings:
    config = OmegaConf.to_container(OmegaConf.load(EXAMPLES / name), resolve=True)
    del config["task"]["name"]
    return config | {"task": config["task"] | {"train": Path(config["task"]["train"])} | task}


def training(backbone: str, lr: float, backbone_lr: float, steps: int) -> Settings:
    groups = [{"match": backbone, "lr_scale": backbone_lr / lr}]
    return {"steps": steps, "optimizer": {"lr": lr, "groups": groups}}


class Study(ABC):
    """One recipe's data, candidates and baseline."""

    name: str
    recipe: type[onward.Task]
    with_no_test: type[onward.Task]
    pretraining: Settings
    pretrained_models: int
    task: Settings
    design: Sequence[str]
    """The settings that a model from scratch takes from the pre-trained one."""
    score: str
    sizes: Sequence[int]
    candidates: Mapping[str, Settings]

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sources = [folder / f"pretraining-{seed}" for seed in range(self.pretrained_models)]
        for seed, source in enumerate(self.sources):
            settings = dict(self.pretraining, dir=source, seed=seed, threads=1)
            onward.train(self.name, **settings)

    @abstractmethod
    def features(self, task: onward.Task, split: str) -> tuple[np.ndarray, np.ndarray]:
        """Give the baseline's inputs, and the labels."""

    @abstractmethod
    def baseline(self, penalty: float, train: Any) -> Callable[[Any], float]:
        """Fit to some features, and give what scores others."""

    def start(self, is_pretrained: bool, size: int, seed: int) -> Settings:
        design = {name: value for name, value in self.pretraining["task"].items() if name in self.design}
        source = (
            {"pretrained": str(self.sources[seed % len(self.sources)])}
            if is_pretrained
            else {"pretrained": None, **design}
        )
        return self.task | source | {"train_size": size, "train_seed": seed}

    def network(self, method: str, size: int, candidate: str, seed: int) -> Fitted:
        """`method` is pretrained, scratch or shuffled."""
        settings = dict(self.candidates[candidate])
        fields = self.start(method != "scratch", size, seed) | settings.pop("task", {})
        result = onward.train(
            (EhrWithShuffledLabels if method == "shuffled" else self.with_no_test)(**fields),
            dir=self.folder / f"{method}-{size}-{candidate}-{seed}",
            seed=seed,
            threads=1,
            batch_size=min(size, 32),
            schedule={"name": "constant"},
            eval={"every": 100, "at": [10, 25, 50], "best": self.score, "patience": None, "batch_size": 256},
            log={"every": 100},
            **settings,
        )
        return result.scores["valid"][self.score], partial(self._test_score, fields, result.model)

    def regression(self, size: int, penalty: float, seed: int) -> Fitted:
        task = self.recipe(**self.start(False, size, seed))
        score = self.baseline(penalty, self.features(task, "train"))
        return score(self.features(task, "valid")), lambda: score(self.features(task, "test"))

    @torch.no_grad()
    def _test_score(self, fields: Settings, model: torch.nn.Module) -> float:
        task = self.recipe(**fields)
        batch = task.collate(list(task.data("test")))
        return task.metrics(task.loss(model.cpu().eval(), batch).outputs)[self.score]


class Synthea(Study):
    """Each seed pre-trains its own model. The baseline reads which codes a history holds."""

    name, recipe, with_no_test, score = "ehr", Ehr, EhrWithNoTest, "roc_auc"
    pretrained_models = len(SEEDS)
    pretraining, task = (
        example("ehr.yaml") | {"eval": {"every": "20epochs"}},
        example("ehr-outcome.yaml")["task"],
    )
    design = ("layers", "heads", "width", "feed_forward")
    sizes = (25, 100, 842)
    candidates = {  # noqa: RUF012
        f"{head}-{name}": {"task": {"head": head}} | training("bert", *rest)
        for head, name, *rest in (
            ("first_code", "whole", 1e-3, 1e-3, 100),
            ("first_code", "head", 1e-2, 1e-4, 100),
            ("first_code", "long", 3e-4, 3e-4, 300),
            ("next_visit", "whole", 1e-3, 1e-3, 100),
            ("next_visit", "head", 1e-2, 1e-4, 100),
        )
    }

    def features(self, task: onward.Task, split: str) -> tuple[np.ndarray, np.ndarray]:
        rows, size = list(task.data(split)), int(task.data("train").ids.max()) + 1
        present = [np.bincount(row["codes"], minlength=size) > 0 for row in rows]
        return np.array(present), np.array([row["label"] for row in rows])

    def baseline(self, penalty: float, train: Any) -> Callable[[Any], float]:
        model = LogisticRegression(C=1 / penalty).fit(*train)
        return lambda scored: roc_auc_score(scored[1], model.decision_function(scored[0]))


class Bonn(Study):
    """One pre-trained model serves all seeds. The baseline reads the log power in five bands."""

    name, recipe, with_no_test, score = "spectrogram", Spectrogram, SpectrogramWithNoTest, "accuracy"
    pretrained_models = 1
    pretraining = example("spectrogram.yaml", mask_rate=0.35) | {
        "steps": 1500,
        "eval": {"every": 1500, "batch_size": 256},
    }
    task = example("spectrogram-bonn.yaml", stride=None)["task"]  # so that labelled windows do not overlap
    design = tuple(Design.model_fields)
    sizes = (10, 50, 250)
    candidates = {  # noqa: RUF012
        name: training("backbone", *rest)
        for name, *rest in (("whole", 3e-3, 3e-3, 100), ("head", 1e-2, 3e-5, 100), ("long", 3e-3, 3e-4, 200))
    }

    def features(self, task: onward.Task, split: str) -> tuple[np.ndarray, np.ndarray]:
        windows = task.data(split).windows
        samples = np.stack([windows.samples(index) for index in range(len(windows))])
        hertz, power = scipy.signal.welch(samples, windows.rate, nperseg=256)
        edges = pairwise((0.5, 4, 8, 13, 30, 60))
        bands = [power[:, (low <= hertz) & (hertz < high)].sum(1) for low, high in edges]
        return np.log(bands).T, np.take(windows.labels, windows.table[:, 2])

    def baseline(self, penalty: float, train: Any) -> Callable[[Any], float]:
        model = make_pipeline(StandardScaler(), LogisticRegression(C=1 / penalty, max_iter=1000)).fit(*train)
        return lambda scored: model.score(*scored)


def chosen(fit: Callable[[Any, int], Fitted], candidates: Iterable[Any]) -> tuple[Any, list[Fitted]]:
    """Give the candidate with the best mean validation score, and its model of each seed."""
    fits = {candidate: [fit(candidate, seed) for seed in SEEDS] for candidate in candidates}
    return max(fits.items(), key=lambda item: sum(valid for valid, _ in item[1]))


def mean_and_error(values: Sequence[float], sign: str = "") -> str:
    return f"{statistics.mean(values):{sign}.3f} ± {statistics.stdev(values) / len(values) ** 0.5:.3f}"


def rows_of(study: Study, size: int, is_test: bool) -> Iterator[list[str]]:
    methods = [
        chosen(partial(study.network, "pretrained", size), study.candidates),
        chosen(partial(study.network, "scratch", size), study.candidates),
        chosen(partial(study.regression, size), PENALTIES),
    ]
    scores = [[test() if is_test else valid for valid, test in fits] for _, fits in methods]
    leads = [np.subtract(scores[0], other).tolist() for other in scores[1:]]
    names = ", ".join(str(name) for name, _ in methods)
    cells = [str(size), *map(mean_and_error, scores), *(mean_and_error(lead, "+") for lead in leads), names]
    yield cells
    if isinstance(study, Synthea) and size == study.sizes[0]:
        fits = [study.network("shuffled", size, methods[0][0], seed) for seed in SEEDS]
        control = mean_and_error([test() if is_test else valid for valid, test in fits])
        yield [f"{size}, shuffled", control, *[""] * (len(cells) - 2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=["ehr", "spectrogram"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--valid", action="store_true")
    parser.add_argument("--sizes", type=int, nargs="+")
    arguments = parser.parse_args()
    study = (Synthea if arguments.recipe == "ehr" else Bonn)(arguments.folder.absolute())
    rows = (
        row for size in arguments.sizes or study.sizes for row in rows_of(study, size, not arguments.valid)
    )
    heads = [
        "labels",
        "pre-trained",
        "scratch",
        "regression",
        "lead over scratch",
        "over regression",
        "chosen",
    ]
    split = "validation" if arguments.valid else "test"
    print(f"{study.score} on the {split} split: mean ± standard error over {len(SEEDS)} seeds\n")
    for cells in chain([heads, ["---"] * len(heads)], rows):
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
