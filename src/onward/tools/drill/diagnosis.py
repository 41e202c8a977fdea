"""Says why two runs differ, and what to do about it."""

from onward.checkpoint.identity import table
from onward.tools.drill.differences import Difference
from onward.tools.drill.starts import Row, Start

DEPENDS_ON_PROCESSES = (
    "Or it depends on the number of processes: run.batches() does, and so does any use after the "
    "slices of a value from inside one. If it passes on one number, that is the cause."
)
_SHOWN = 6


def what_differs(difference: Difference, other: str) -> str:
    shown = {name: (_shown(a), _shown(b)) for name, (a, b) in list(difference.parts.items())[:_SHOWN]}
    return f"The first difference is at step {difference.step}:\n\n" + table(
        shown, ("what", "undisturbed", other)
    )


def why_not_deterministic(difference: Difference, first: Start, second: Start) -> str:
    lines = [f"`{name}` differs between the two." for name in _differing_found(difference, first, second)]
    if difference.step == 0:
        lines.append(
            "Call onward.seed(0) before the model and any random split are made, and seed each generator."
        )
    else:
        lines.append(
            "Look for a generator made without a seed (np.random.default_rng(), random.Random()), a clock, "
            "the order of a set of strings or of a directory, or a GPU kernel that is not deterministic."
        )
    return "\n".join(
        ["The command is not deterministic: two undisturbed runs differ, with no kill at all.", *lines]
    )


def why_not_resumable(difference: Difference, resumed_at: int, undisturbed: Start) -> str:
    rows = (row for row in undisturbed.rows_of(difference.run) if row["step"] <= difference.step)
    lines = list(dict.fromkeys(lost for row in rows for lost in row.get("lost", ())))[:_SHOWN]
    lines = lines or [
        "Look for state that Onward cannot see: in a file, in a library's globals, in an object written in "
        "C, or left out by run.ignore()."
    ]
    if "the batch" in difference.parts:
        lines.append(
            "A batch differs first, so look in the data set and collate, and at the top of the epoch."
        )
    heading = f"The command is deterministic, but a restart at step {resumed_at} loses some of its state."
    return "\n".join([heading, *lines])


def found_that_ends_otherwise(undisturbed: Start, last: Start) -> list[str]:
    """Name the found state that differs at the end, though nothing tracked or logged was affected."""
    ends = [[row for row in each.boundaries() if row["ended"]] for each in (undisturbed, last)]
    names = _differing(ends[0][-1], ends[1][-1]) if all(ends) else []
    listed = ", ".join(f"`{name}`" for name in names)
    return [f"These end otherwise, which is harmless if they are timings: {listed}."] if names else []


def _differing_found(difference: Difference, a: Start, b: Start) -> list[str]:
    """Name what differs at the first boundary where anything does, which is more likely cause than effect."""
    pairs = zip(a.rows_of(difference.run), b.rows_of(difference.run), strict=False)
    return next(filter(None, (_differing(*pair) for pair in pairs if pair[0]["step"] <= difference.step)), [])


def _differing(a: Row, b: Row) -> list[str]:
    was, now = a.get("found", {}), b.get("found", {})
    return [name for name, text in was.items() if now.get(name, text) != text][:_SHOWN]


def _shown(value: str | None) -> str:
    if value is None:
        return "absent"
    return f"digest {value[1:13]}" if value.startswith("#") else value
