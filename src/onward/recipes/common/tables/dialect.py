"""Works out a text table's separator, and whether its quotes are syntax or text."""

import csv
import re
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, islice
from pathlib import Path

from onward import OnwardError
from onward.recipes.common.files import MAX_LINE, format_of, place
from onward.recipes.common.tables.table import Wanted, count_named

_SEPARATORS = "\t,;|"
_SAMPLE_LINES = 200
_ANNOUNCEMENT = re.compile(r'(?i)"?sep=([^"\n])"?[\t,; ]*\n')


def find_separator(path: Path, lines: list[str], wanted: Wanted, setting: str | None) -> str:
    """From task.separator, else from Excel's first line `sep=;`, which is blanked, else from the rows."""
    if announced := lines and _ANNOUNCEMENT.fullmatch(lines[0]):
        lines[0] = "\n"
    if setting is not None:
        return _parse_separator(setting)
    return announced[1] if announced else _guess_separator(path, lines, wanted)


def _parse_separator(setting: str) -> str:
    """The character that task.separator stands for. A real tab is hard to type in a shell."""
    separator = "\t" if setting.lower() in ("tab", r"\t") else setting
    if len(separator) != 1 or separator in '"\r\n':
        raise OnwardError(
            f"task.separator is {setting!r}. Give the word tab, or one character other than a quote "
            "or a line end."
        )
    return separator


def _guess_separator(path: Path, lines: Sequence[str], wanted: Wanted) -> str:
    """The separator that reveals the wanted names or, failing that, cuts the most rows alike."""
    sample = _sample(lines)
    scores = {separator: _score(sample, separator, wanted) for separator in _SEPARATORS}
    best = [separator for separator in _SEPARATORS if scores[separator] == max(scores.values())]
    _, regular_rows = scores[best[0]]
    if not regular_rows:  # a single column
        return "," if format_of(path) == "csv" else "\t"
    # Commas are common in texts and tabs are not, so a tab wins a tie.
    if len(best) > 1 and best[0] != "\t":
        raise OnwardError(
            f"{path.name} could be separated by {best[0]!r} or by {best[1]!r}. Say which with task.separator."
        )
    return best[0]


def _sample(lines: Sequence[str]) -> list[str]:
    """The first lines that are not blank: fewer if they are long."""
    sample = list(islice(filter(str.strip, lines), _SAMPLE_LINES))
    sizes = list(accumulate(map(len, sample)))
    return sample[: max(1, bisect(sizes, MAX_LINE))]


def _score(sample: Sequence[str], separator: str, wanted: Wanted) -> tuple[int, int]:
    """The most wanted names in one row, and how many rows have the table's width if that is above 1."""
    # A quote that is only text would swallow the lines after it.
    if '"' in _quoted_cell(separator).sub("", "".join(sample)):
        rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in sample]
    else:
        rows = list(csv.reader(sample, delimiter=separator))
    header = max(rows, key=lambda row: count_named(wanted, row), default=[])
    named = count_named(wanted, header)
    widths = Counter(map(len, rows))
    width = len(header) if named else max(widths, key=lambda width: (widths[width], width), default=0)
    return named, widths[width] if width > 1 else 0


def is_spaced(lines: Sequence[str], separator: str) -> bool:
    """Whether a space follows every separator before an unquoted cell, as people type: "text, label"."""
    unquoted = re.sub('"[^"]*"', '""', "".join(_sample(lines)))
    tight = re.search(f'{re.escape(separator)}[^ "\n]', unquoted)
    return separator not in "\t " and separator + " " in unquoted and not tight


def _quoted_cell(separator: str) -> re.Pattern[str]:
    """Matches a whole cell in quotes, the CSV way, and captures what is between them."""
    inside_cell = f"[^{re.escape(separator)}\n]"
    return re.compile(f'"(?<!{inside_cell}")((?:[^"]++|"")*+)"(?!{inside_cell})')


def guess_quoted(path: Path, lines: Sequence[str], separator: str, spaced: bool) -> bool:
    """Whether quotes enclose cells, as in CSV, or are part of the text, as in GLUE's files.

    The whole file is weighed, because the one row that tells may be the last.
    """
    text = "".join(lines)
    if '"' not in text:
        return separator != "\t"
    if spaced:
        text = text.replace(separator + " ", separator)
    cells = list(_quoted_cell(separator).finditer(text))
    stray = text.count('"') > sum(cell[0].count('"') for cell in cells)
    widths = Counter(line.count(separator) for line in lines if line.strip())
    # Only a CSV writer doubles a quote, or puts quotes on every row.
    doubled = any('""' in cell[1] and separator not in cell[1] for cell in cells)
    everywhere = len(cells) >= widths.total() - 1

    if stray:
        if cells and (doubled or everywhere):
            return True
        # A tab in a text is too rare to explain an uneven row; a comma is not.
        usual = max(widths, key=widths.__getitem__)
        return separator != "\t" and any('"' in line and line.count(separator) != usual for line in lines)

    # Every quote is where a CSV writer could have put it, but that may be chance.
    doubtful = None
    if len(widths) == 1 and 0 not in widths:
        doubtful = next((cell for cell in cells if "\n" in cell[1]), None)
    if separator == "\t" and not everywhere and not any(re.search('["\t\n,]', cell[1]) for cell in cells):
        doubtful = cells[0]
    if doubtful and not doubled:
        line = text.count("\n", 0, doubtful.start()) + 1
        raise OnwardError(
            f'{place(path, line)} has a " that may enclose a cell or be part of the text, and the rest of '
            "the file fits both. Set task.quoted=true if quotes enclose cells, or task.quoted=false."
        )
    return True
