from pathlib import Path

import pytest
from sklearn.datasets import load_digits

from commands import recipe
from onward import OnwardError

Digits = recipe("digits")
ROW = ",".join(["4"] * 64)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_images_are_read_with_any_line_end(end):
    Path("in.csv").write_bytes(end.join(["\ufeffsep=,", "Num\xe9ros", ROW, "", ROW, ""]).encode())

    assert Digits().inputs(Path("in.csv")).flatten(1).tolist() == [[0.25] * 64] * 2


def test_a_file_that_is_not_utf_8_is_refused_with_its_line_and_no_setting_that_digits_lacks():
    Path("in.csv").write_bytes(f"Scans\nNum\xe9ros\n{ROW}".encode("cp1252"))

    with pytest.raises(OnwardError, match=r"line 2 is not utf-8 text\. Save the file as UTF-8 text\.$"):
        Digits().inputs(Path("in.csv"))


def test_an_image_is_described_by_its_number_in_scikit_learns_set():
    data, labels = Digits().data("train"), load_digits().target

    assert [data.describe(index) for index in (0, 8, len(data) - 1)] == [
        f"image {number} of scikit-learn's digits: {labels[number]}" for number in (1, 10, 1796)
    ]


def test_numbered_columns_are_a_header_and_the_summary_says_so():
    Path("in.csv").write_text(",".join(map(str, range(64))) + f"\n{ROW}\n{ROW}\n")
    task = Digits()
    task.data("valid"), task.inputs(Path("in.csv"))

    assert task.summary().splitlines() == [
        "valid: scikit-learn's digits, 200 images of 8 by 8 pixels, 10 classes",
        "input: in.csv, 2 images",
        "  passed over: 1 line of title or header",
    ]


def test_pixels_from_0_to_1_are_refused():
    Path("in.csv").write_text(ROW.replace("4", "0.25"))

    with pytest.raises(OnwardError, match="Multiply the pixels by 16"):
        Digits().inputs(Path("in.csv"))
