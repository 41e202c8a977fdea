"""Which patients there are, with which labels, and in which split."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from onward import OnwardError
from onward.recipes.common.stratified import stratified
from onward.recipes.common.summaries import if_any
from onward.recipes.ehr.columns import find_columns, read_columns
from onward.recipes.ehr.events import read_events
from onward.recipes.ehr.histories import Array, Histories
from onward.recipes.ehr.pickles import is_pickle, read_records
from onward.recipes.ehr.settings import EhrSettings

_ANSWERS = {"0": 0, "0.0": 0, "false": 0, "no": 0, "1": 1, "1.0": 1, "true": 1, "yes": 1}


def read_histories(path: Path, settings: EhrSettings) -> Histories:
    if is_pickle(path):
        return read_records(path, Path(settings.types) if settings.types else None)
    return read_events(path, settings)


def read_splits(settings: EhrSettings, held_out: tuple[float, float] | None) -> dict[str, Histories]:
    paths = settings.split_files
    splits = {split: read_histories(path, settings) for split, path in paths.items()}
    _require_apart(splits, paths)
    if settings.outcome:
        known = {name for histories in splits.values() for name in histories.names}
        if unseen := [number for number, code in enumerate(settings.outcome, 1) if code not in known]:
            raise OnwardError(
                f"No patient has code number {unseen[0]} of task.outcome. Write it as the data does, and put "
                "it in quotes."
            )
    splits = _with_labels(splits, settings)
    if held_out:
        whole, (valid, test) = splits["train"], held_out
        places = np.searchsorted([test, test + valid], whole.draws("split"), side="right")
        shares = {"test": test, "valid": valid, "train": 1}
        splits = {
            split: whole.take(np.flatnonzero(places == place))
            for place, split in enumerate(shares)
            if shares[split]
        }
    if settings.subset:
        train = splits["train"]
        splits["train"] = _only(
            train, np.argsort(train.draws("subset"))[: settings.subset], "beyond task.subset"
        )
    _require_usable(splits, settings)
    if settings.train_size:
        train = splits["train"]
        labels = np.zeros_like(train.lengths) if train.labels is None else train.labels
        chosen = stratified(labels, settings.train_size, settings.train_seed)
        splits["train"] = _only(train, chosen, "beyond task.train_size")
    return splits


def read_to_score(settings: EhrSettings, split: str) -> Histories:
    """A split that has its own file, for a trained model: the other files need not be there."""
    splits = _with_labels({split: read_histories(settings.split_files[split], settings)}, settings)
    _require_patients(splits, settings)
    return splits[split]


def before_outcome(histories: Histories, outcome: list[str]) -> Histories:
    """Label 1 and the visits before the outcome's first; or label 0 and those before a drawn visit.

    Were the others' histories left whole, their length would give the label away.
    """
    starts, visits = histories.starts, histories.visits
    wanted = set(outcome)
    is_outcome = np.array([name in wanted for name in histories.names])[histories.codes]
    first, last = visits[starts], visits[starts + histories.lengths - 1]
    onset = np.minimum.reduceat(np.where(is_outcome, visits, visits.max() + 1), starts)
    labels = onset <= last
    drawn = np.minimum(first + 1 + (histories.draws("cut") * (last - first)).astype(np.int64), last)
    is_before = visits < np.repeat(np.where(labels, onset, drawn), histories.lengths)
    lengths = np.add.reduceat(is_before.astype(np.int64), starts)
    chosen = np.flatnonzero(lengths)
    labelled = replace(histories, labels=labels.astype(np.int64))
    kept = _only(labelled, chosen, "with no earlier visit to predict from", lengths[chosen])
    later = int(histories.lengths[chosen].sum() - kept.lengths.sum())
    return kept.passing_over(if_any(later, "code", "from the predicted visit on"))


def _only(histories: Histories, chosen: Array, others: str, lengths: Array | None = None) -> Histories:
    left_out = len(histories.patients) - len(chosen)
    return histories.take(chosen, lengths).passing_over(if_any(left_out, "patient", others))


def _with_labels(splits: dict[str, Histories], settings: EhrSettings) -> dict[str, Histories]:
    """Patients are in the order of their draws, so the order of a file's patients makes no difference."""
    if settings.outcome:
        splits = {split: before_outcome(part, settings.outcome) for split, part in splits.items()}
    elif settings.labels:
        labels = _read_labels(Path(settings.labels), settings)
        splits = {split: _labelled(part, labels) for split, part in splits.items()}
        if "train" in splits:
            spare = len(labels) - sum(len(part.patients) for part in splits.values())
            splits["train"] = splits["train"].passing_over(
                if_any(spare, "label", "of a patient with no code")
            )
    return {split: part.take(np.argsort(part.draws("split"))) for split, part in splits.items()}


def _read_labels(path: Path, settings: EhrSettings) -> dict[str, int]:
    columns = read_columns(path, settings, find_columns(path, settings, ["patient", "label"], []))
    (patients,), (answers,) = columns["patient"], columns["label"]
    labels: dict[str, int] = {}
    for row, (patient, text) in enumerate(zip(patients.ids(), answers.texts(), strict=True)):
        if (label := _ANSWERS.get(text.lower())) is None:
            raise answers.fault(
                row, "is neither 0 nor 1. Mend it, or remove the row to leave the patient out."
            )
        if labels.setdefault(patient, label) != label:
            raise answers.fault(row, "differs from an earlier row of the same patient. Keep one of them.")
    return labels


def _labelled(histories: Histories, labels: dict[str, int]) -> Histories:
    found = np.array([labels.get(patient, -1) for patient in histories.patients])
    return _only(replace(histories, labels=found), np.flatnonzero(found >= 0), "with no row in task.labels")


def _require_apart(splits: dict[str, Histories], paths: dict[str, Path]) -> None:
    earlier: dict[str, set[str]] = {}
    for split, histories in splits.items():
        for other, patients in earlier.items():
            if shared := len(patients.intersection(histories.patients)):
                raise OnwardError(
                    f"{paths[other].name} (task.{other}) and {paths[split].name} (task.{split}) share "
                    f"{shared} of their patients. Put each in one file, or give task.train alone."
                )
        earlier[split] = set(histories.patients)


def _require_patients(splits: dict[str, Histories], settings: EhrSettings) -> None:
    for split, histories in splits.items():
        if not histories.patients:
            cure = "Give more patients" + ", or change task.held_out" * (len(settings.split_files) == 1)
            hint = " Patients without a row in task.labels are left out: ids must be spelt alike in both."
            raise OnwardError(
                f"No patient is left for the {split} split. {cure}." + hint * bool(settings.labels)
            )


def _require_usable(splits: dict[str, Histories], settings: EhrSettings) -> None:
    _require_patients(splits, settings)
    labels = splits["train"].labels
    for split, histories in splits.items():
        if (histories.labels is None) != (labels is None):
            raise OnwardError(f"Only one of task.train and task.{split} has labels. Give files of one kind.")
    if labels is not None and labels.min() == labels.max():
        raise OnwardError(f"Every training patient has the label {labels[0]}. Give patients of both kinds.")
