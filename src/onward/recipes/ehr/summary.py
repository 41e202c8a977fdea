"""Tells what a split's patients are, and what makes them unfit. No id, code or date is shown."""

import re
from collections.abc import Iterator

import numpy as np

from onward.recipes.common.summaries import Overview, counted, if_any
from onward.recipes.ehr.blueprint import FIRST_CODE, UNKNOWN, Blueprint
from onward.recipes.ehr.examples import Examples
from onward.recipes.ehr.histories import Array, Histories

_MOST_UNKNOWN = 0.9
_FEWEST_RESPELT = 3  # fewer may be chance, as 250.0 and 250.00 are two codes
_LIST_MARKS = re.compile(r"[\s,;|\[\]'\"]+")


def add_patients(
    overview: Overview, split: str, examples: Examples, blueprint: Blueprint, is_held_out: bool
) -> None:
    """`is_held_out` says that the split is a share of task.train, whose file the training split tells of."""
    histories, source = examples.histories, examples.histories.source
    visits = _visit_counts(histories)
    head = (
        f"{counted(len(examples), 'patient')}, {counted(int(visits.sum()), 'visit')}, "
        f"{counted(len(examples.ids), 'code')} ({len(np.unique(histories.codes)):,} distinct, "
        f"{(examples.ids == UNKNOWN).mean():.1%} unknown), from {histories.where.path.name}"
    ) + f" with {source.amount}" * (not is_held_out)
    first = f"{counted(int(histories.lengths[0]), 'code')} in {counted(int(visits[0]), 'visit')}"
    details = {
        "columns": "" if is_held_out else source.columns,
        "labels": "" if split == "input" else _labels(examples),
        "example": f"the patient of {examples.describe(0)}, with {first}",
    }
    cut = int((histories.lengths - examples.lengths).sum())
    passed_over = [
        *source.passed_over * (not is_held_out),
        *if_any(cut, "older code", "beyond task.max_length"),
    ]
    faults = list(_unknown_codes(split, examples, blueprint, is_held_out))
    if split == "train":
        faults += _nothing_to_learn(examples)
    overview.add(split, head, details, passed_over, faults)


def _visit_counts(histories: Histories) -> Array:
    """A pickled record's visit numbers may have gaps."""
    begins = np.diff(histories.visits, prepend=0) != 0
    begins[histories.starts] = True
    return np.asarray(np.add.reduceat(begins.astype(np.int64), histories.starts))


def _labels(examples: Examples) -> str:
    if (labels := examples.histories.labels) is None:
        return "no discharge dates, and so no stay task" * (examples.histories.stays is None)
    words = f"{labels.sum():,} with the outcome and {len(labels) - labels.sum():,} without"
    return words + ", so there is no roc_auc or pr_auc to score or to stop by" * bool(
        labels.min() == labels.max()
    )


def _unknown_codes(split: str, examples: Examples, blueprint: Blueprint, is_held_out: bool) -> Iterator[str]:
    histories, is_unknown = examples.histories, examples.ids == UNKNOWN
    if not is_unknown.any():
        return
    unknown, counts = np.unique(histories.codes[is_unknown], return_counts=True)
    known = {form for code in blueprint.vocabulary[FIRST_CODE:] for form in _spellings(code)}
    is_respelt = np.array([not known.isdisjoint(_spellings(histories.names[code])) for code in unknown])
    start = (
        f"{counts.sum():,} of the {len(is_unknown):,} codes of the {split} patients in "
        f"{histories.where.path.name} are unknown to the model."
    )
    if is_respelt.sum() >= _FEWEST_RESPELT and counts[is_respelt].sum() > counts.sum() / 2:
        place = np.isin(histories.codes, unknown[is_respelt]).argmax()
        patient = int(np.searchsorted(histories.starts, place, side="right")) - 1
        yield (
            f"{start} It knows {counts[is_respelt].sum():,} of them in another spelling, such as one of the "
            f"patient of {examples.describe(patient)}. Write the codes as in training: mind dots, leading "
            "zeros, case, and the .0 that a column of floats adds."
        )
    elif is_unknown.all() or (not is_held_out and is_unknown.mean() > _MOST_UNKNOWN):
        yield f"{start} Check that task.code names the codes' column, in the model's coding system."


def _spellings(code: str) -> set[str]:
    return {re.sub(r"[\W_]", "", form).lstrip("0").casefold() for form in (code, code.removesuffix(".0"))}


def _nothing_to_learn(examples: Examples) -> Iterator[str]:
    histories = examples.histories
    name, codes = histories.where.path.name, {histories.names[code] for code in np.unique(histories.codes)}
    lists = [parts for code in codes if len(parts := set(_LIST_MARKS.split(code)) - {""}) > 1]
    if len(codes) == 1:
        yield f"Every training patient in {name} has one and the same code. Check task.code."
    elif sum(not codes.isdisjoint(parts) for parts in lists) > len(codes) / 2:
        yield f"Most codes in {name} are lists of other codes. Give each diagnosis a row of its own."
    elif histories.labels is None and histories.lengths.max() == 1:
        yield (
            f"Every training patient in {name} has one code, so a masked code cannot be told from others. "
            "Check that task.patient names the patients' column, and give each diagnosis a row."
        )
