"""A table with one diagnosis a row becomes each patient's visits, in order."""

from pathlib import Path

import numpy as np

from onward import OnwardError
from onward.recipes.common.summaries import counted, if_any
from onward.recipes.common.tables.dates import DAY
from onward.recipes.ehr.columns import Cells, find_columns, missing, named, numbered, read_columns
from onward.recipes.ehr.histories import Array, Histories, Source
from onward.recipes.ehr.settings import EhrSettings

Columns = dict[str, list[Cells]]


def read_events(path: Path, settings: EhrSettings) -> Histories:
    columns = _columns(path, settings)
    patients, owners = numbered(columns["patient"][0].ids())
    parts = zip(*(cells.codes() for cells in columns["code"]), strict=True)
    names, codes = numbered("_".join(part) if all(part) else "" for part in parts)
    admissions = _admissions(settings)
    began, ended = _joined_times(columns, admissions, settings) if admissions else _times(columns, settings)

    if "visit" in columns:
        _, keys = numbered(columns["visit"][0].ids())
    else:
        assert began is not None
        began = began // DAY * DAY
        keys = ((began if ended is None else ended) // DAY).astype(np.int64)
    _, visits = np.unique(owners * (keys.max() + 1) + keys, return_inverse=True)
    time = columns["visit"][0].ranks(by_text=False) if began is None else began
    first = _per_group(np.minimum, time, visits)
    last = first if ended is None else _per_group(np.maximum, ended, visits)

    within = [cells.ranks(by_text=True) for cells in reversed(columns.get("order", []))]
    rows = np.lexsort((*within, visits, first[visits], last[visits], owners))
    # Of a code that a visit repeats, the first stays.
    rows = rows[np.sort(np.unique(visits[rows] * len(names) + codes[rows], return_index=True)[1])]
    is_empty = codes == (names.index("") if "" in names else -1)  # MIMIC has admissions without a diagnosis
    rows = rows[~is_empty[rows]]
    if not len(rows):
        raise OnwardError(f"{path.name} holds no code. Check task.code.")

    stays = None if ended is None else _per_group(np.maximum, (last // DAY - first // DAY)[visits], owners)
    present, starts, lengths = np.unique(owners[rows], return_index=True, return_counts=True)
    numbers = np.cumsum(np.diff(visits[rows], prepend=-1) != 0)
    first_rows = _per_group(np.minimum, np.arange(len(owners)), owners)
    source = Source(
        counted(len(owners), "row"),
        named(columns)
        + (f"; in {Path(settings.admissions or '').name}, {named(admissions)}" if admissions else ""),
        [
            *if_any(int(is_empty.sum()), "row", "with no code"),
            *if_any(int((~is_empty).sum()) - len(rows), "row", "repeating a code of the same visit"),
            *if_any(len(patients) - len(present), "patient", "with no code"),
        ],
    )
    return Histories(
        [patients[index] for index in present],
        columns["patient"][0].where.take(first_rows[present]),
        lengths,
        names,
        codes[rows],
        numbers - np.repeat(numbers[starts], lengths) + 1,
        None if stays is None else stays[present].astype(np.int64),
        source=source,
    )


def _columns(path: Path, settings: EhrSettings) -> Columns:
    if settings.admissions:
        return read_columns(
            path, settings, find_columns(path, settings, ["patient", "code", "visit"], ["order"])
        )
    roles = find_columns(path, settings, ["patient", "code"], ["visit", "date", "discharge", "order"])
    if "date" not in roles:
        if "visit" not in roles or "discharge" in roles:
            raise missing(path, "date")
        if str(roles["visit"][0]).casefold() == "hadm_id":
            raise OnwardError(
                f"{path.name} has no dates, and MIMIC's hadm_id does not follow time. Set task.admissions to "
                "the ADMISSIONS table."
            )
    return read_columns(path, settings, roles)


def _times(columns: Columns, settings: EhrSettings) -> tuple[Array | None, Array | None]:
    """Each row's admission and discharge, where the table has them."""
    if "date" not in columns:
        return None, None
    (admitted,) = columns["date"]
    began = admitted.dates(settings.date_format)
    if (empty := np.isnan(began)).any():
        raise admitted.fault(empty.argmax(), "is empty. Fill it in, or remove the row.")
    if "discharge" not in columns:
        return began, None
    (discharged,) = columns["discharge"]
    ended = discharged.dates(settings.date_format)
    # A day's grace, since MIMIC dates a death at midnight and has such discharges before the admission.
    if (backwards := ended // DAY < began // DAY - 1).any():
        raise discharged.fault(backwards.argmax(), "is before the admission. Mend or remove the row.")
    return began, np.fmax(began, ended)


def _admissions(settings: EhrSettings) -> Columns:
    if not settings.admissions:
        return {}
    path = Path(settings.admissions)
    return read_columns(path, settings, find_columns(path, settings, ["visit", "date"], ["discharge"]))


def _joined_times(
    columns: Columns, admissions: Columns, settings: EhrSettings
) -> tuple[Array | None, Array | None]:
    began, ended = _times(admissions, settings)
    assert began is not None
    (listed,), (wanted,) = admissions["visit"], columns["visit"]
    places: dict[str, int] = {}
    for row, visit in enumerate(listed.ids()):
        if began[earlier := places.setdefault(visit, row)] != began[row]:
            raise listed.fault(row, f"has another date in {listed.where(earlier)}. List each visit once.")
    rows = np.array([places.get(visit, -1) for visit in wanted.ids()])
    if rows.min() < 0:
        raise wanted.fault(
            rows.argmin(), f"is not in {listed.where.path.name}. Add that visit, or remove the row."
        )
    return began[rows], None if ended is None else ended[rows]


def _per_group(extreme: np.ufunc, values: Array, groups: Array) -> Array:
    found = np.empty(groups.max() + 1, values.dtype)
    found[groups] = values
    extreme.at(found, groups, values)
    return found
