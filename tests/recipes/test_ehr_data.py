"""From the user's files to histories, labels and splits."""

import csv
import os
import pickle
from collections import defaultdict
from datetime import date, datetime
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from commands import recipe
from onward import OnwardError
from onward.recipes.common.tables import dates
from onward.recipes.ehr.cohort import read_histories
from runs import DATA, needs_data

Ehr = recipe("ehr")


def unpacked(histories):
    ends = np.cumsum(histories.lengths)[:-1]
    parts = np.split(histories.codes, ends), np.split(histories.visits, ends)
    return {
        patient: [(histories.names[code], visit) for code, visit in zip(codes, visits, strict=True)]
        for patient, codes, visits in zip(histories.patients, *parts, strict=True)
    }


def read(path, **settings):
    return read_histories(Path(path), Ehr(Path(path), **settings))


def written(text, name="events.csv"):
    Path(name).write_text(text)
    return Path(name)


def pickled(name, *values, protocol=2):
    Path(name).write_bytes(b"".join(pickle.dumps(value, protocol) for value in values))
    return Path(name)


def test_med_berts_table_gives_visits_order_and_stays():
    rows = """patient_id vadate vddate diag poa diagnosis_priority third_party_ind
        a 2020-03-02 2020-03-08 late 1 1 0
        b 2020-01-01 2020-01-09 0389 1 1 0
        a 2020-01-01 2020-01-02 250.00 1 10 0
        a 2020-01-01 2020-01-02 389 2 1 0
        a 2020-01-01 2020-01-02 250.0 1 9 0
        a 2020-01-01 2020-01-02 third 1 1 1
        a 2020-01-01 2020-01-02 250.0 2 5 0
        a 2020-03-01 2020-03-08 389 1 2 0"""
    path = written("\n".join("\t".join(row.split()) for row in rows.splitlines()), "events.tsv")

    histories = read(path)

    assert unpacked(histories) == {
        "a": [("250.0", 1), ("250.00", 1), ("third", 1), ("389", 1), ("late", 2), ("389", 2)],
        "b": [("0389", 1)],
    }
    assert histories.stays.tolist() == [7, 8]
    data = Ehr(path, held_out=(0, 0)).data("train")
    assert {name: data[i]["long_stay"] for i, name in enumerate(data.histories.patients)} == {"a": 0, "b": 1}


def test_visit_numbers_stand_in_for_dates_and_columns_may_be_numbered():
    histories = read(written("p,10,x\np,9,y\np,9,\n"), patient=0, visit=1, code=2, header=False)
    assert unpacked(histories) == {"p": [("y", 1), ("x", 2)]}


def test_a_word_in_an_order_column_leaves_the_numbers_in_order():
    histories = read(written("patient,code,visit,order\np,d,1,\np,c,1,#N/A\np,b,1,10\np,a,1,9\n"))
    assert [code for code, _ in unpacked(histories)["p"]] == list("abcd")


def test_parquet_keeps_its_types_but_not_fractional_codes():
    columns = {"subject_id": [7.0, 7.0], "admittime": [datetime(2150, 1, 2, 3), datetime(1950, 1, 1)]}
    columns |= {"dischtime": [date(2150, 1, 5), None], "icd_version": [9, 10]}
    pyarrow.parquet.write_table(pyarrow.table(columns | {"icd_code": ["0389", "E11"]}), "a.parquet")
    pyarrow.parquet.write_table(pyarrow.table(columns | {"code": [250.0, 1.5]}), "b.parquet")

    assert unpacked(read("a.parquet")) == {"7": [("10_E11", 1), ("9_0389", 2)]}
    with pytest.raises(OnwardError, match=r"row 1: task\.code is not stored as text"):
        read("b.parquet")


def test_parquet_may_hold_text_as_bytes_but_no_rounded_ids():
    for name, patient in (("a", b"007"), ("b", 2.0**53)):
        table = pyarrow.table({"patient": [patient], "code": [b"0389"], "visit": [1]})
        pyarrow.parquet.write_table(table, f"{name}.parquet")

    assert unpacked(read("a.parquet")) == {"007": [("0389", 1)]}
    with pytest.raises(OnwardError, match=r"row 1: task\.patient has lost digits"):
        read("b.parquet")


def test_two_digit_years_do_not_put_1965_after_2020():
    rows = "patient,code,date\np,new,1/2/20\np,old,1/2/75\n"
    assert unpacked(read(written(rows), date_format="%d/%m/%y")) == {"p": [("old", 1), ("new", 2)]}
    with pytest.raises(OnwardError, match=r"line 4: task\.date has a year of two digits"):
        read(written(rows + "p,oldest,1/2/65\n"), date_format="%d/%m/%y")


def test_a_column_that_holds_no_dates_is_refused_at_its_first_row():
    rows = "".join(f"p,x,no{n}\n" for n in range(100))
    with patch.object(dates, "_readings", wraps=dates._readings) as tried, pytest.raises(OnwardError):
        read(written("patient,code,date\n" + rows))
    assert tried.call_count == 1


@needs_data
def test_mimic_and_synthea_work_as_they_are():
    folder = DATA / "ehr" / "mimic3-demo"
    diagnoses, admissions = (
        list(csv.DictReader((folder / name).read_text().splitlines()))
        for name in ("DIAGNOSES_ICD.csv", "ADMISSIONS.csv")
    )
    times, expected = {row["hadm_id"]: row["admittime"] for row in admissions}, defaultdict(dict)
    for row in sorted(diagnoses, key=lambda row: (times[row["hadm_id"]], int(row["seq_num"]))):
        expected[row["subject_id"]].setdefault(row["hadm_id"], {})[row["icd9_code"]] = None

    assert unpacked(read(folder / "DIAGNOSES_ICD.csv", admissions=folder / "ADMISSIONS.csv")) == {
        patient: [(code, number) for number, codes in enumerate(visits.values(), 1) for code in codes]
        for patient, visits in expected.items()
    }
    with pytest.raises(OnwardError, match=r"Set task\.admissions"):
        read(folder / "DIAGNOSES_ICD.csv")
    synthea = read(DATA / "ehr" / "synthea" / "conditions.csv")
    visits = sum(history[-1][1] for history in unpacked(synthea).values())
    assert (len(synthea.patients), len(synthea.names), visits, synthea.stays) == (1404, 118, 6627, None)


@pytest.mark.parametrize(
    ("text", "settings", "words"),
    [
        ("SECRET,SECRET1,1999-01-01\n", {}, "Set task.patient"),
        ("SECRET,SECRET1,1999-01-01\n", {"patient": "secrets", "code": 1, "date": 2}, "no column 'secrets'"),
        ("SECRET,x,y\na,x,y\na,x,y\n", {"patient": 0, "code": 1, "visit": 2}, "line 1 may be a header"),
        ("patient,code\nSECRET,SECRET\n", {}, "Set task.date"),
        ("patient,code,date\nSECRET,SECRET,1999-13-13\n", {}, "line 2: task.date is not a date"),
        ("patient,code,date\nSECRET,SECRET,01/02/1999\n", {}, "line 2: task.date may have the day or"),
        ("patient,code,date\nSECRET,SECRET,\n", {}, "line 2: task.date is empty"),
        ("patient,code,date\n,SECRET,1999-01-01\n", {}, "line 2: task.patient is empty"),
        ("patient,code,date\nSECRET,,1999-01-01\n", {}, "holds no code"),
        ("patient,code,date\nSECRET,1.999E+14,1999-01-01\n", {}, "line 2: task.code has lost digits"),
        ("patient,code,date,discharge\nSECRET,x,1999-02-01,1999-01-01\n", {}, "is before the admission"),
        ("patient,code,visit\nSECRET,x,SECRET\n", {"admissions": "stays.csv"}, "is not in stays.csv"),
        ("patient,code,visit\nSECRET,x,1\n", {"labels": "stays.csv"}, "line 2: task.label is neither"),
        ("patient,code,visit\nSECRET,x,1\n", {"outcome": ["SECRET"]}, "code number 1 of task.outcome"),
        ("patient,code,visit\nSECRET,x,1\n", {"valid": "events.csv"}, "share 1 of their patients"),
        ("patient,code,visit\nSECRET,x,1\n", {}, "No patient is left"),
    ],
)
def test_a_refusal_names_the_place_and_no_patients_data(text, settings, words):
    written("visit,date,patient,label\n1,1999-01-01,SECRET,SECRET\n", "stays.csv")

    with pytest.raises(OnwardError, match=words) as refusal:
        Ehr(written(text), **settings).data("train")

    assert "SECRET" not in str(refusal.value)
    assert "999" not in str(refusal.value)


def splits_of(task):
    return {split: set(task.data(split).histories.patients) for split in ("train", "valid", "test")}


def test_a_patient_keeps_one_split_whatever_the_file_and_the_vocabulary_is_the_training_splits():
    rows = [f"p{n},own{n},1\n" for n in range(2000)]
    task = Ehr(written("patient,code,visit\n" + "".join(rows)))
    whole = splits_of(task)
    part = splits_of(Ehr(written("patient,code,visit\n" + "".join(rows[::-3]), "part.csv"), subset=50))

    assert [len(patients) / 2000 for patients in whole.values()] == pytest.approx([0.7, 0.1, 0.2], abs=0.03)
    assert sum(map(len, whole.values())) == len(set.union(*whole.values())) == 2000
    assert all(part[split] < whole[split] for split in whole)
    assert len(part["train"]) == 50
    assert set(task._blueprint.vocabulary[3:]) == {f"own{patient[1:]}" for patient in whole["train"]}


def test_an_outcome_is_kept_out_of_the_input_with_all_that_follows_it():
    rows = "ill,a,1 ill,b,2 ill,X,2 ill,c,3 ill,Y,4 born,Y,1 born,a,2 once,a,1".split()  # noqa: SIM905
    rows += [f"well{n},c{visit},{visit}" for n in range(50) for visit in range(1, 5)]
    path = written("\n".join(["patient,code,visit", *rows]))

    histories = Ehr(path, outcome=["X", "Y"], held_out=(0, 0)).data("train").histories

    found = unpacked(histories)
    assert [name for name, label in zip(found, histories.labels, strict=True) if label] == ["ill"]
    assert found.pop("ill") == [("a", 1)]
    assert len(found) == 50
    assert {len(history) for history in found.values()} == {1, 2, 3}


def test_labels_come_from_a_table_and_patients_without_one_are_left_out():
    path = written("patient,code,visit\na,x,1\nb,x,1\nc,x,1\n")
    labels = written("patient,dead\nc,0\na,TRUE\nz,1\n", "labels.csv")
    histories = Ehr(path, labels=labels, label="dead", held_out=(0, 0)).data("train").histories
    assert dict(zip(histories.patients, histories.labels, strict=True)) == {"a": 1, "c": 0}


def described(data):
    return {patient: data.describe(index) for index, patient in enumerate(data.histories.patients)}


def test_a_patient_is_described_by_the_place_of_their_first_row_alone():
    rows = "".join(f"p{n},x,{visit}\n\n" for visit in (2, 1) for n in range(40))
    path = written(f"Title\npatient,code,visit\nuncoded,,1\n{rows}")
    pickled("a.types", {"x": 1})
    records = pickled("a.bencs.train", [["none", 0, [], []], ["a", 0, [1], [1]]], [["b", 1, [1], [1]]])

    found = described(Ehr(path, subset=20).data("train"))

    assert len(found) == 20
    assert found == {patient: f"events.csv, line {4 + 2 * int(patient[1:])}" for patient in found}
    assert described(Ehr(records, held_out=(0, 0)).data("train")) == {
        "a": "a.bencs.train, record 2",
        "b": "a.bencs.train, record 3",
    }


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_every_pickle_of_a_file_is_read(protocol):
    pickled("a.types", {"empty_pad": 0, "0389": 1, "389": 2}, protocol=protocol)
    first, second = [[1, [7, 2], [3, 0], [2, 1], [1, 2]]], [["b", [8], [0], [1], [1]]]

    histories = read(pickled("a.bencs.train", first, second, protocol=protocol))

    assert unpacked(histories) == {"1": [("389", 1), ("0389", 2)], "b": [("0389", 1)]}
    assert histories.stays.tolist() == [7, 8]
    assert read(pickled("ft.train", [[1, 1, [2], [1]]]), types="a.types").labels.tolist() == [1]
    ids = [[patient, 1, [2], [1]] for patient in (7.0, 2**64 - 1)]
    assert read(pickled("a.bencs.test", ids, protocol=protocol)).patients == ["7", str(2**64 - 1)]


@pytest.mark.parametrize(("types", "words"), [({2**70: 1}, "over 64 bits"), ({"\ud800": 1}, "half of a")])
def test_a_strange_vocabulary_is_refused(types, words):
    pickled("a.types", types)
    with pytest.raises(OnwardError, match=words):
        read(pickled("a.bencs.train", [[1, 1, [1], [1]]]))


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (pickle.dumps([MakesAFolder()]), "other than plain lists"),
        (pickle.dumps([[1, 1, [np.int64(1)], [1]]]), "other than plain lists"),
        (pickle.dumps([{"a": 1}]), "other than plain lists"),
        (pickle.dumps([[1, 1, [1], [1]]])[:-3], "cut short"),
        (b"\x80\x02]r\xff\xff\xff\x7f.", "damaged"),
        (pickle.dumps([[1, 1, [1], [1]], [2, 2, [1], [1]]]), "record 2 should be"),
        (pickle.dumps([[1, 1, [1, 1], [1]]]), "record 1 should be"),
        (pickle.dumps([[1, 1, [5], [1]]]), "the vocabulary lacks"),
        (pickle.dumps([[1, 1, [1], [1]]] * 2), "record 2 repeats a patient"),
        (pickle.dumps([[n, 1, ones, ones] for ones in [[1] * 500] for n in range(500)]), "shares its lists"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pickle_with_anything_else_is_refused_unrun(content, words):
    pickled("a.types", {"x": 1})
    Path("a.bencs.train").write_bytes(content)
    with pytest.raises(OnwardError, match=words):
        read("a.bencs.train")
    assert not Path("ran").exists()


def test_the_summary_counts_every_row_and_shows_no_id_code_or_date():
    rows = ["ann,x,1", "ann,x,1", "ann,y,2", "ann,z,3", "bob,,1", "cy,x,1", "cy,,2", "di,y,1", "eve,y,1"]
    labels = written("patient,label\nann,1\ncy,0\neve,0\nzed,1\n", "labels.csv")
    path = written("\n".join(["patient_id,diag,visit", *rows]))
    task = Ehr(path, labels=labels, held_out=(0, 0), max_length=2)
    first = task.data("train").histories.patients[0]
    example = {"ann": "2, with 3 codes in 3 visits", "cy": "7, with 1 code in 1 visit"}[first]

    assert task.summary().splitlines() == [
        "train: 3 patients, 5 visits, 5 codes (3 distinct, 0.0% unknown), from events.csv with 9 rows",
        "  columns: patient = patient_id, code = diag, visit = visit",
        "  labels: 1 with the outcome and 2 without",
        f"  example: the patient of events.csv, line {example}",
        "  passed over: 2 rows with no code; 1 row repeating a code of the same visit; 1 patient with no "
        "code; 1 patient with no row in task.labels; 1 label of a patient with no code; 1 older code beyond "
        "task.max_length",
    ]
    assert not task.data_faults()


def coded(name, codes, each=3):
    rows = (f"{name}{row // each},{code},{row}" for row, code in enumerate(codes))
    return written("\n".join(["patient,code,visit", *rows]), f"{name}.csv")


KNOWN = ["1001", "1002", "1003", "038.9", "041.1", "079.9", "V10", "V11", "V12"]


@pytest.mark.parametrize(
    ("codes", "words"),
    [
        (["1001.0", "1002.0", "1003.0"], "It knows 3 of them in another spelling"),
        ([*KNOWN, "38.9", "41.1", "79.9"], "another spelling, such as one of the patient of b.csv, line 11"),
        ([*KNOWN, "0389", "v10", "v11"], "It knows 3 of them in another spelling"),
        (["V10", *(f"I{n}" for n in range(20))], "20 of the 21 codes of the test patients in b.csv"),
        (["V10", "1001.0", *(f"I{n}" for n in range(5))], None),
    ],
)
def test_codes_in_another_spelling_or_system_are_a_fault_and_new_codes_are_not(codes, words):
    task = Ehr(coded("a", KNOWN), test=coded("b", codes))
    task.data("train"), task.data("test")

    assert [words in fault for fault in task.data_faults()] == [True] * bool(words)
    assert not any(code in fault for code in codes for fault in task.data_faults())


@pytest.mark.parametrize(
    ("codes", "each", "words"),
    [
        (["x"] * 60, 3, "one and the same code"),
        (KNOWN * 9, 1, "task.patient names the patients' column"),
        (["a", "b", "a;b", "b;c", "a;b;c"] * 12, 3, "lists of other codes"),
        (range(90), 3, "task.code names the codes' column"),
    ],
)
def test_a_column_that_cannot_be_the_codes_or_the_patients_is_a_fault(codes, each, words):
    task = Ehr(coded("a", codes, each), held_out=(0, 0.3))
    task.data("train"), task.data("test")

    assert [words in fault for fault in task.data_faults()] == [True]


def test_the_data_tells_which_settings_are_unused():
    pickled("a.types", {"x": 1})
    tasks = [
        Ehr(written("patient,code,date,discharge\np,x,2020-01-01,2020-01-02\n"), held_out=(0, 0)),
        Ehr(coded("a", KNOWN), held_out=(0, 0)),
        Ehr(pickled("a.bencs.train", [[1, [2], [0], [1], [1]]]), held_out=(0, 0)),
    ]
    for task in tasks:
        task.data("train")

    assert [set(task.unused_fields()) - {"compile", "label", "head", "train_seed"} for task in tasks] == [
        {"types"},
        {"types", "long_stay"},
        {"patient", "header", "separator", "quoted", "sheet", "encoding"}
        | {"code", "date", "discharge", "visit", "order", "date_format", "admissions"},
    ]
