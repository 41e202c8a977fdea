"""Finds the columns that the settings leave open, by the names that MIMIC, Synthea and Med-BERT use."""

from collections.abc import Collection, Mapping
from pathlib import Path

from onward import OnwardError
from onward.recipes.common.settings import listed
from onward.recipes.common.tables import columns_among, read_table
from onward.recipes.common.tables.settings import Column
from onward.recipes.ehr.cells import Cells
from onward.recipes.ehr.settings import EhrSettings

# Synthea's STOP ends a condition and not a stay, and its ENCOUNTER often lies days from START.
_USUAL = {
    "patient": ("patient", "patient_id", "subject_id"),
    "code": ("code", "diag", "icd9_code", "icd_version icd_code", "icd_code"),
    "date": ("date", "vadate", "admittime", "start"),
    "discharge": ("discharge", "vddate", "dischtime"),
    "visit": ("visit", "visit_id", "hadm_id"),
    "order": ("order", "seq_num", "poa third_party_ind diagnosis_priority", "diagnosis_priority"),
}

Roles = Mapping[str, list[Column]]


def find_columns(
    path: Path, settings: EhrSettings, needed: Collection[str], optional: Collection[str]
) -> Roles:
    roles = {role: listed(getattr(settings, role)) for role in (*needed, *optional)}
    open_roles = [role for role in roles if getattr(settings, role) is None]
    if open_roles and settings.header is not False:
        names = {name for role in open_roles for choice in _USUAL[role] for name in choice.split()}
        given = {column for columns in roles.values() for column in columns if isinstance(column, str)}
        present = columns_among(path, names | given, separator=settings.separator, encoding=settings.encoding)
        present -= {column.casefold() for column in given}
        for role in open_roles:
            choices = (choice.split() for choice in _USUAL[role])
            roles[role] = next((list(choice) for choice in choices if present.issuperset(choice)), [])
    for role in needed:
        if not roles[role]:
            raise missing(path, role)
    return {role: columns for role, columns in roles.items() if columns}


def missing(path: Path, role: str) -> OnwardError:
    usual = ", ".join(name for name in _USUAL.get(role, [role]) if " " not in name)
    return OnwardError(
        f"{path.name} has no {role} column under a usual name ({usual}). Set task.{role} to its name, or to "
        "its number from 0."
    )


def read_columns(path: Path, settings: EhrSettings, roles: Roles) -> dict[str, list[Cells]]:
    wanted = {
        (role, f"task.{role}" + f".{number}" * (len(columns) > 1)): column
        for role, columns in roles.items()
        for number, column in enumerate(columns)
    }
    table = read_table(
        path,
        {setting: column for (_, setting), column in wanted.items()},
        private=True,
        **settings.table_options,
    )
    found: dict[str, list[Cells]] = {role: [] for role in roles}
    for ((role, setting), column), values in zip(wanted.items(), table.columns, strict=True):
        found[role].append(Cells(values, table.where, setting, column))
    return found


def named(columns: Mapping[str, list[Cells]]) -> str:
    """Gives "patient = subject_id, code = column 3"."""
    return ", ".join(
        f"{role} = " + " + ".join("column " * isinstance(c.column, int) + str(c.column) for c in parts)
        for role, parts in columns.items()
    )
