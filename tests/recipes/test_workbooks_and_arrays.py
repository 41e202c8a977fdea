import datetime
import json
import zipfile
from pathlib import Path

import openpyxl
import pyarrow.csv
import pyarrow.parquet
import pytest

from onward.recipes.common.tables import columns_among, read_table
from recipes.classifying import refusal

WANTED = {"task.text": "text", "task.label": "label"}
ROWS = [["text", "label"], ["good", 1], ["bad", 0]]
RECORDS = [{"ReviewId": 7, "text": "good", "label": 1}, {"label": 0, "text": "bad", "ReviewId": 8}]
COLUMNS = [["good", "bad"], [1, 0]]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("t.xlsx")
    return Path("t.xlsx")


def edit_sheet(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    sheet = members["xl/worksheets/sheet1.xml"].replace(b" />", b"/>").replace(b"<v></v>", b"<v/>")
    assert old in sheet
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"xl/worksheets/sheet1.xml": sheet.replace(old, new)}).items():
            archive.writestr(name, content)


def test_a_table_is_found_below_a_title_among_empty_rows_and_on_a_later_sheet():
    rows = [["Reviews of May"], [], [None, *ROWS[0]], [None, *ROWS[1], "a note"], [], [None, *ROWS[2]]]
    path = workbook(About=[["Made by", "us"]], Empty=[], Data=rows)

    table = read_table(path, WANTED)

    assert (table.columns, table.where(1)) == (COLUMNS, "t.xlsx, row 6")
    assert "all sheets but 'Data'" in table.passed_over
    assert columns_among(path, ["label", "date"]) == {"label"}


def test_two_sheets_that_fit_need_a_choice():
    path = workbook(Old=ROWS[:2], New=ROWS)

    with refusal("Set task.sheet to one of 'Old', 'New'."):
        read_table(path, WANTED)
    with refusal("has no sheet 'Newer'"):
        read_table(path, WANTED, sheet="Newer")
    assert read_table(path, WANTED, sheet="new").columns == COLUMNS


def test_cells_are_read_as_a_spreadsheet_shows_them():
    day = datetime.datetime(2024, 2, 1)
    cells = [day, day.replace(hour=15), 3.0, 0.1 + 0.2, True, "007", "a_x000D_\nb", 389]
    book = openpyxl.load_workbook(path := workbook(A=[["text"], *([cell] for cell in cells)]))
    book["A"]["A9"].number_format = "0000"
    book.save(path)
    edit_sheet(path, b'ref="A1:A9"', b'ref="A1:A2"')

    (column,) = read_table(path, {"task.text": "text"}).columns

    expected = ["2024-02-01", "2024-02-01 15:00:00", 3, 0.3, "True", "007", "a\nb", "0389"]
    assert list(map(repr, column)) == list(map(repr, expected))


def test_a_formula_gives_its_saved_result_and_one_without_is_refused_where_it_is_read():
    path = workbook(A=[["text", "label", "other"], ["good", "=2-1", "=1/0"], ["bad", 0, "#N/A"]])

    with refusal("t.xlsx, row 2: task.label is a formula with no saved result"):
        read_table(path, WANTED)
    edit_sheet(path, b"<f>2-1</f><v/>", b"<f>2-1</f><v>1</v>")
    assert read_table(path, WANTED).columns == COLUMNS
    with refusal("t.xlsx, row 3: task.label is the error #N/A"):
        read_table(workbook(A=[*ROWS[:2], ["bad", "#N/A"]]), WANTED)


def test_a_file_that_is_no_workbook_is_refused():
    Path("t.xlsx").write_text("text,label\n")

    with refusal("cannot be read as an Excel workbook"):
        read_table(Path("t.xlsx"), WANTED)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("whole", [RECORDS, {"version": 1, "data": RECORDS}])
def test_a_json_array_is_read_alone_or_under_a_key(whole, indent):
    (path := Path("t.json")).write_text(json.dumps(whole, indent=indent))

    table = read_table(path, WANTED)

    assert (table.columns, table.where(1)) == (COLUMNS, "t.json, item 2")
    assert columns_among(path, ["label", "date"]) == {"label"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"text": "a", "label": 1},\n{"text" "b"}]', "t.json, line 3 is not valid JSON"),
        ('[{"text": "a", "label": 1}, "b"]', "t.json, item 2 is not a JSON object"),
        ('[{"text": "a", "label": 1}, {"text": "b"}]', "t.json, item 2 has no column 'label'"),
        (json.dumps({"train": RECORDS, "test": RECORDS}), "2 arrays of objects (train, test)"),
        ("[]", "has no rows of data"),
    ],
)
def test_other_json_is_refused_with_its_place(text, message):
    Path("t.json").write_text(text)

    with refusal(message):
        read_table(Path("t.json"), WANTED)


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet", "xlsx"])
def test_ids_and_texts_are_carried_from_every_format(suffix):
    table, path = pyarrow.Table.from_pylist(RECORDS), Path(f"t.{suffix}")
    pyarrow.csv.write_csv(table, "t.csv")
    pyarrow.parquet.write_table(table, "t.parquet")
    Path("t.json").write_text(json.dumps(RECORDS))
    workbook(A=[table.column_names, *zip(*table.to_pydict().values(), strict=True)])

    carried = read_table(path, {"task.text": "text"}, with_ids=True).carried()

    assert carried == {"ReviewId": ["7", "8"] if suffix == "csv" else [7, 8], "text": ["good", "bad"]}
