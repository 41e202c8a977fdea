import csv
import gzip
import io
import math
import random
import subprocess
import sys
import time
import tracemalloc
from datetime import datetime, timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onward import OnwardError
from onward.recipes.common.tables import columns_among, read_table
from onward.recipes.common.tables.dates import read_dates
from runs import DATA, needs_data

NAMED = {"task.text": "text", "task.label": "label"}
NUMBERED = {"task.text": 0, "task.label": 1}
CLEAN = 'text,label\n"Well, café",joy\nNA,fear\n'
COLUMNS = [["Well, café", "NA"], ["joy", "fear"]]


@pytest.fixture
def read(tmp_path):
    def read(name, content, columns=NAMED, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, columns, **options)

    return read


def emotions_layout(rows):
    row = rows[0]
    return (0, 1) if len(row) == 3 and row[1].replace(",", "").isdigit() else None


def split_on_tabs(path):
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [line.decode().split("\t") for line in content.splitlines()]


def parquet(**columns):
    pyarrow = pytest.importorskip("pyarrow")
    file = io.BytesIO()
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.table(columns), file)
    return file.getvalue()


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize(
    ("name", "size"), [("train.tsv.gz", 43_410), ("dev.tsv", 5_426), ("test.tsv", 5_427)]
)
def test_goemotions_reads_row_for_row_with_no_setting(name, size):
    path = DATA / "goemotions" / name
    raw, labels, _ = zip(*split_on_tabs(path), strict=True)
    texts = [text[1:-1].replace('""', '"') if text.startswith('"') else text for text in raw]

    assert len(texts) == size and texts != list(raw)
    assert read_table(path, NAMED, headerless=emotions_layout).columns == [texts, list(labels)]
    assert read_table(path, NUMBERED).columns == [texts, list(labels)]


@needs_data
@pytest.mark.parametrize(
    ("name", "size"), [("rte/train.tsv", 2_490), ("rte/dev.tsv", 277), ("sst2/dev.tsv", 872)]
)
def test_glue_reads_row_for_row_with_no_setting(name, size):
    header, *rows = split_on_tabs(DATA / name)
    expected = [list(column) for column in zip(*rows, strict=True)]

    assert len(rows) == size
    assert read_table(DATA / name, {column: column for column in header}).columns == expected
    assert read_table(DATA / name, {f"c{i}": i for i in range(len(header))}).columns == expected


SAVED = {
    "clean": CLEAN,
    "semicolons": "text;label\nWell, café;joy\nNA;fear\n",
    "tabs": "text\tlabel\nWell, café\tjoy\nNA\tfear",
    "bars": "text|label\nWell, café|joy\nNA|fear\n",
    "excel's sep line": "sep=;\ntext;label\nWell, café;joy\nNA;fear\n",
    "header case and padding": CLEAN.replace("text,label", " Text , LABEL"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,\n  \n"),
    "title": "Survey, spring, 2024\nExported,today\n\n" + CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "empty columns in one row": CLEAN.replace("joy", "joy,,"),
    "all quoted": '"text","label"\n"Well, café","joy"\n"NA","fear"\n',
    "spaces": 'text, label\n"Well, café", joy\nNA, "fear"\n',
    "spaces except before quotes": 'text, label\n"Well, café", joy\nNA,"fear"\n',
    "index and other order": ',label,text\n0,joy,"Well, café"\n1,fear,NA\n',
    "two files joined": CLEAN.replace("NA", "\ufefftext,label\nNA"),
    "gzipped": gzip.compress(CLEAN.encode(), mtime=0),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, form):
    assert read("data.csv", SAVED[form]).columns == COLUMNS


@pytest.mark.parametrize("name", ["DATA.CSV", "data.Csv.GZ", "data.v2.tsv", "data.txt"])
def test_the_suffix_may_be_in_any_case(read, name):
    assert read(name, CLEAN).columns == COLUMNS


@pytest.mark.parametrize("text", ["NA", "null", '"', "=1+1", "0389", '"Go," he said', " padded ", "a\u2028b"])
@pytest.mark.parametrize("separator", ["\t", ";"])
def test_text_stays_text(read, text, separator):
    content = f"text\tlabel\n{text}\t1\nplain\t0\n".replace("\t", separator)
    assert read("data.tsv", content).columns == [[text, "plain"], ["1", "0"]]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    texts=st.lists(st.text('a ,;\t"\n', max_size=6), min_size=1, max_size=4),
    separator=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_is_never_misread(tmp_path_factory, texts, separator, quoting):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="") as file:
        writer = csv.writer(file, delimiter=separator, quoting=quoting)
        writer.writerows([("text", "label"), *((text, "1") for text in texts)])
    try:
        table = read_table(path, NAMED)
    except OnwardError as error:
        assert "fits both" in str(error)
        table = read_table(path, NAMED, quoted=True)
    assert table.columns == [texts, ["1"] * len(texts)]


def test_rows_know_the_line_they_start_on(read):
    table = read("data.csv", 'Title\ntext,label\n"two\r\nlines",a\n\nlast,b\n')
    assert table.columns[0] == ["two\nlines", "last"]
    assert [table.where(0), table.where(1)] == ["data.csv, line 3", "data.csv, line 6"]


@pytest.mark.parametrize(
    ("content", "as_text", "as_syntax"),
    [
        ('text\tlabel\n"\t1\n"\t0\n', ['"', '"'], ["\t1\n"]),
        ('text\tlabel\n"Hi"\t1\nb\t0\n', ['"Hi"', "b"], ["Hi", "b"]),
    ],
)
def test_quotes_that_fit_both_readings_need_the_setting(read, content, as_text, as_syntax):
    with pytest.raises(OnwardError, match=r"line 2 .*task\.quoted"):
        read("data.tsv", content)
    assert read("data.tsv", content, quoted=False).columns[0] == as_text
    assert read("data.tsv", content, quoted=True).columns[0] == as_syntax


def test_two_possible_separators_need_the_setting(read):
    with pytest.raises(OnwardError, match=r"task\.separator"):
        read("data.csv", "a;1,2\nb;3,4\n", NUMBERED)
    assert read("data.csv", "a;1,2\nb;3,4\n", NUMBERED, separator=";").columns[1] == ["1,2", "3,4"]


@pytest.mark.parametrize(("setting", "character"), [("tab", "\t"), (r"\t", "\t"), ("^", "^")])
def test_a_separator_setting_reads_a_file_of_any_name(read, setting, character):
    assert read("data", f"text{character}label\na{character}b\n", separator=setting).columns == [["a"], ["b"]]


@pytest.mark.parametrize("first", ["sep=;", '"SEP=;"', "sep=;;"])
def test_excels_first_line_names_the_separator_and_is_no_row(read, first):
    table = read("data.csv", f"{first}\r\na;1,2\r\nb;3,4\r\n", NUMBERED)
    assert table.columns == [["a", "b"], ["1,2", "3,4"]]
    assert table.where(0) == "data.csv, line 2"


def test_a_first_row_with_one_cell_is_a_row_unless_it_stands_apart(read):
    assert read("data.csv", "a,\nb,1\n", NUMBERED).columns[0] == ["a", "b"]
    assert read("data.csv", "a,\n\nb,1\n", NUMBERED, header=False).columns[0] == ["a", "b"]


def test_commas_do_not_split_a_single_column(read):
    assert read("data.tsv", "text\na, b\nc, d\n", {"task.text": "text"}).columns == [["a, b", "c, d"]]


@pytest.mark.parametrize(
    ("content", "header", "texts"),
    [
        ("a,1\nb,0\n", None, ["a", "b"]),
        ("a,yes\nb,no\n", None, ["a", "b"]),
        ("review,stars\na,1\nb,0\n", None, ["a", "b"]),
        ("Title\nreview,stars\na,1\n", None, ["a"]),
        ("Text,mood\na,yes\n", None, ["a"]),
        ("review,mood\na,yes\n", True, ["a"]),
        ("text,label\na,1\n", False, ["text", "a"]),
    ],
)
def test_numbered_columns_skip_only_an_evident_header(read, content, header, texts):
    assert read("data.csv", content, NUMBERED, header=header).columns[0] == texts


def test_a_known_layout_is_used_only_when_there_is_no_header(read):
    rows = "a\t4,27\tx\ntext\t3\ty\n"
    assert read("data.tsv", rows, headerless=emotions_layout).columns == [["a", "text"], ["4,27", "3"]]
    assert read("data.tsv", "label\ttext\n1\ta\n", headerless=lambda rows: (0, 1)).columns == [["a"], ["1"]]
    with pytest.raises(OnwardError, match="no column 'text'"):
        read("data.tsv", rows, headerless=emotions_layout, header=True)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_read_only_when_named(read, encoding):
    with pytest.raises(OnwardError, match=r"task\.encoding"):
        read("data.csv", CLEAN.encode(encoding))
    assert read("data.csv", CLEAN.encode(encoding), encoding=encoding).columns == COLUMNS


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_a_bad_byte_deep_in_the_file_is_placed_on_its_line(read, end):
    with pytest.raises(OnwardError, match=r"data\.csv, line 5002 is not utf-8"):
        read("data.csv", end.join([b"text,label", *[b"a,1"] * 5000, b"caf\xe9,1", b"b,0"]))


def test_jsonl_keeps_native_values(read):
    content = '\ufeff{"Text": "0389", "label": [1, 2]}\r\n\n{"label": null, "Text": "NA"}'
    for columns in (NAMED, NUMBERED):
        table = read("data.jsonl.gz", gzip.compress(content.encode()), columns)
        assert table.columns == [["0389", "NA"], [[1, 2], None]]
        assert table.where(1) == "data.jsonl.gz, line 3"


@pytest.mark.parametrize(("name", "pack"), [("data.parquet", bytes), ("data.PARQUET.gz", gzip.compress)])
def test_parquet_keeps_native_values(read, name, pack):
    table = read(name, pack(parquet(Label=[[1, 2], None], id=[7, 8], text=["0389", "NA"])))
    assert table.columns == [["0389", "NA"], [[1, 2], None]]
    assert table.where(1) == f"{name}, row 2"


def test_bad_parquet_is_refused(read):
    whole = parquet(text=["a"], label=[1])
    for broken in (whole[:-20], b"", whole[:4] + bytes(40) + whole[44:]):
        with pytest.raises(OnwardError, match=r"data\.parquet cannot be read as Parquet"):
            read("data.parquet", broken)
    with pytest.raises(OnwardError, match="Did you mean labels"):
        read("data.parquet", parquet(text=["a"], labels=[1]))
    with pytest.raises(OnwardError, match="no rows"):
        read("data.parquet", parquet(text=[], label=[]))


@pytest.mark.slow
def test_pyarrow_is_not_imported_with_the_reader():
    check = "import sys, onward.recipes.common.tables; sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


ROW = '{"text": "a", "label": 1}\n'
REFUSED = [
    ("a.csv", "id,text,labels\n1,a,b\n", {}, r"\(task.label\). Did you mean labels\? .*id, text, labels"),
    ("a.csv", "text,label,label\na,b,c\n", {}, "2 columns called 'label'.*task.label=1"),
    ("a.csv", "a,b\nc,d\n", {}, "no header, give column numbers"),
    ("a.csv", "text^label\na^b\n", {}, "set task.separator"),
    ("a.csv", "text,label\na,1\nb, c,0\n", {}, "line 3 has 3 cells where line 1 has 2"),
    ("a.tsv", 'text\tlabel\n"a" b\t1\nc\n', {}, "line 3 has 1 cell where"),
    ("a.csv", 'text,label\n"a, b",1\n"open,1\nc,0\n', {}, "line 3 opens a quote.*task.quoted"),
    ("a.csv", "", {}, "no rows"),
    ("a.csv", "text,label\n,\n", {}, "no rows"),
    ("a.csv", CLEAN, {"header": False}, "task.text is 'text'.*task.header=false"),
    ("a.csv", CLEAN, {"separator": "::"}, "task.separator"),
    ("a.csv", CLEAN, {"encoding": "utf-9"}, "task.encoding"),
    ("a.csv", CLEAN, {"columns": {"task.text": 2}}, r"no column 2 \(task.text\)"),
    ("a.csv", CLEAN, {"columns": {"task.text": -1}}, "no column -1"),
    ("a.csv", "review,mood\na,up\nb,up\n", {"columns": NUMBERED}, "'mood'.*task.header"),
    ("a.csv", "Title\na,1\nb,0\n", {"columns": NUMBERED}, r"a title \(line 1\) must be removed"),
    ("a.csv", "Title,\n\na,1\nb,0\n", {"columns": NUMBERED}, "line 1 may be a title.*task.header"),
    ("a.csv", "text,label\n".encode("utf-16-le"), {}, "zero byte.*task.encoding"),
    ("a.csv.gz", SAVED["gzipped"][:-9], {}, "damaged or incomplete gzip"),
    ("a.csv.gz", SAVED["gzipped"][:-8] + bytes(8), {}, "damaged or incomplete gzip"),
    ("a.xls", "PK", {}, "Save it as .csv"),
    ("a.jsonl", "\n", {}, "no rows"),
    ("a.jsonl", ROW + '{"text": "b', {}, "line 2 is not valid JSON"),
    ("a.jsonl", ROW + '{"text": "b"}', {}, "line 2 has no column 'label'"),
    ("a.jsonl", ROW.replace('"a"', r'"\ud83d"'), {}, "line 1 has half of a character"),
    ("a.jsonl", "[" * 200_000, {}, "line 1 is (nested too deeply|not valid JSON)"),
    ("a.jsonl", f"[{ROW.strip()}]", {}, "not a JSON object.*lines=True"),
]


@pytest.mark.parametrize(("name", "content", "options", "message"), REFUSED, ids=[row[3] for row in REFUSED])
def test_bad_input_is_refused_with_its_cause(read, name, content, options, message):
    with pytest.raises(OnwardError, match=message):
        read(name, content, **options)


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    with pytest.raises(OnwardError, match=r"train\.csv does not exist"):
        read_table(tmp_path / "train.csv", NAMED)
    with pytest.raises(OnwardError, match="is a folder"):
        read_table(tmp_path, NAMED)


def test_a_line_past_the_limit_is_refused_before_it_is_unpacked(read):
    content = gzip.compress(b"text,label\n") + gzip.compress(b"a" * 1_000_000) * 500
    tracemalloc.start()
    try:
        with pytest.raises(OnwardError, match="line 2 is longer than the limit"):
            read("data.csv.gz", content)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * 10_000_000  # the limit on a line


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl.gz", "a.parquet.gz"])
def test_a_gzip_file_that_grows_beyond_reason_is_refused(read, name):
    pytest.importorskip("pyarrow")
    with pytest.raises(OnwardError, match=r"over 200 times its size.*gunzip"):
        read(name, gzip.compress((b" " * 9999 + b"\n") * 100) * 2000)


def test_a_large_gzip_file_of_ordinary_growth_is_read(read):
    texts = [f"{number:08x}" * 50 + random.Random(number).randbytes(10).hex() for number in range(1000)]
    block = gzip.compress("".join(f"{text},1\n" for text in texts).encode())
    assert read("a.csv.gz", block * 42, NUMBERED).columns[0] == texts * 42  # 17.8 MB


def test_a_table_that_does_not_fit_in_memory_is_refused(read):
    with patch("csv.reader", side_effect=MemoryError), pytest.raises(OnwardError, match="does not fit"):
        read("a.csv", CLEAN)


@pytest.mark.parametrize("piece", ["a", '"', ' "a,', "1 "])
def test_a_long_line_is_read_in_linear_time(read, piece):
    text = piece * 200_000 + "x"
    started = time.process_time()
    assert read("data.tsv", f"{text}\t1\nb\t0\n", NUMBERED).columns[0] == [text, "b"]
    assert time.process_time() - started < 5  # quadratic time would be minutes


def test_a_name_matches_however_its_accents_are_encoded(read):
    assert read("data.csv", "e\u0301motion,id\njoy,1\n", {"task.label": "\xe9motion"}).columns == [["joy"]]


def dates(*cells, form=None):
    seconds = read_dates(cells, lambda row: f"line {row + 1}", "task.date", form)
    return [None if math.isnan(s) else datetime.min + timedelta(seconds=s, days=-1) for s in seconds]


@pytest.mark.parametrize(
    "day",
    ["2024-02-01", "2024/2/1", "20240201", "1 Feb 2024", "01-FEB-2024", "February 1st, 2024", "01FEB2024"],
)
@pytest.mark.parametrize("time", ["", " 15:04", "T15:04:00.000Z", "T15:04:00-05:00", " 3:04 PM", ":15:04:00"])
def test_dates_are_read_in_the_usual_spellings(day, time):
    assert dates(day + time, "", None) == [datetime(2024, 2, 1, *((15, 4) if time else ())), None, None]


def test_day_or_month_first_is_settled_by_the_column_or_the_setting_and_never_guessed():
    assert dates("01/02/2024", "13/02/2024")[0] == datetime(2024, 2, 1)
    assert dates("01/02/2024", "2/13/2024")[0] == datetime(2024, 1, 2)
    assert dates("01.02.24 9:30", form="%d.%m.%y") == [datetime(2024, 2, 1, 9, 30)]
    for cells, words in [
        (["2024-01-01", "01/02/2024"], "line 2: task.date may have the day or the month first"),
        (["13/02/2024", "02/13/2024"], "line 2: task.date has the month first, but in line 1"),
        (["13/02/24"], "line 1: task.date is not a date"),
        (["45000"], "line 1: task.date is not a date"),
    ]:
        with pytest.raises(OnwardError, match=words):
            dates(*cells)


@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", 'Title\n"ID";When\n1;2\n'), ("a.jsonl", '{"ID":1,"When":2}')]
)
def test_optional_columns_can_be_looked_for_and_a_private_message_lists_none(name, text):
    Path(name).write_text(text)
    assert columns_among(Path(name), ["id", "when", "where"]) == {"id", "when"}
    with pytest.raises(OnwardError, match="no column 'where'") as refusal:
        read_table(Path(name), {"task.id": "id", "task.place": "where"}, private=True)
    assert "When" not in str(refusal.value)
