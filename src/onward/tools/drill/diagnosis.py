"""Says why two runs differ, and what to do about it."""

import re

from onward.checkpoint.identity import table
from onward.tools.drill.differences import Difference
from onward.tools.drill.starts import Start

Variables = dict[str, list[str]]  # name: [kind, type, summary]
DEPENDS_ON_PROCESSES = (
    "Or it depends on the number of processes: run.batches() and FSDP do, and so does any use after the "
    "slices of a value from inside one. If it passes on one number, that is the cause."
)
_SHOWN = 6
_LIKELIEST_FIRST = ("generator", "stateful", "value")


def what_differs(difference: Difference, other: str) -> str:
    shown = {name: (_shown(a), _shown(b)) for name, (a, b) in list(difference.parts.items())[:_SHOWN]}
    return f"The first difference is at step {difference.step}:\n\n" + table(
        shown, ("what", "undisturbed", other)
    )


def why_not_deterministic(difference: Difference, first: Start, second: Start) -> str:
    suspects = _suspects(difference.run, 0, first, second)
    lines = [
        f"`{name}` ({kind}) is not seeded. Give it a seed, and track it: Run(..., {_keyword(name)}={name})."
        if role == "generator"
        else f"`{name}` differs between the two from the start."
        for name, (role, kind, _, _) in suspects.items()
    ][:_SHOWN]
    if difference.step == 0:
        lines.append(
            "Call onward.seed(0) before the model and any random split are made, and seed each generator."
        )
    elif not any(role == "generator" for role, *_ in suspects.values()):
        lines.append(
            "Look for a generator made without a seed (np.random.default_rng(), random.Random()), a clock, "
            "the order of a set of strings or of a directory, or a GPU kernel that is not deterministic."
        )
    return "\n".join(
        ["The command is not deterministic: two undisturbed runs differ, with no kill at all.", *lines]
    )


def why_not_resumable(difference: Difference, resumed_at: int, again: Start, undisturbed: Start) -> str:
    """`again` is a second undisturbed start, the only one that noted its variables at `resumed_at`."""
    # What differs between two undisturbed runs, such as a process id, evidently does no harm.
    harmless = _suspects(difference.run, 0, again, undisturbed)
    suspects = _suspects(difference.run, resumed_at, again, difference.start)
    lines = [
        f"`{name}`{_change(was, now)} at the restart. Keep it in run.state."
        if role == "value"
        else f"`{name}` ({kind}) starts afresh at the restart. Track it: Run(..., {_keyword(name)}={name})."
        for name, (role, kind, was, now) in suspects.items()
        if name not in harmless
    ][:_SHOWN]
    if not lines:
        is_rate = next(iter(difference.parts)).endswith(".lr")
        lines.append(
            "The learning rate differs first. Give the scheduler to Run: Run(..., scheduler=scheduler)."
            if is_rate
            else "Look for what changes as the run goes and is neither given to Run nor kept in run.state."
        )
    if "the batch" in difference.parts:
        lines.append(
            "A batch differs first, so look in the data set and collate, and at the top of the epoch."
        )
    heading = f"The command is deterministic, but it has untracked state, lost at step {resumed_at}."
    return "\n".join([heading, *lines])


def untracked_objects(undisturbed: Start, last: Start) -> list[str]:
    """Those with a state of their own that ended otherwise, though nothing tracked was affected."""
    endings = [[row["variables"] for row in s.boundaries() if row["ended"]] for s in (undisturbed, last)]
    was, now = (dict(ends[-1] if ends else ()) for ends in endings)
    return [
        f"But `{name}` ({kind}) is not tracked, and ends otherwise. If it matters, give it to Run."
        for name, (role, kind, summary) in was.items()
        if role != "value" and name in now and now[name][2] != summary
    ][:_SHOWN]


def _suspects(run: str, step: int, a: Start, b: Start) -> dict[str, tuple[str, str, str, str]]:
    """The variables that differ before a step has been taken, so that they are causes and not effects."""
    (first_a, next_a), (first_b, next_b) = _variables(a, run, step), _variables(b, run, step)
    pairs = {name: (first_a[name], first_b[name]) for name in first_a if name in first_b}
    # A loop's own counter, as from enumerate(), exists only after a step.
    late = [name for name in next_a if name in next_b and name not in pairs and next_a[name][1] == "int"]
    pairs |= {name: (next_a[name], next_b[name]) for name in late}
    suspects = [
        (name, (was[0], was[1], was[2], now[2]))
        for name, (was, now) in pairs.items()
        if was != now
        and (name not in next_a or next_a[name] != next_b.get(name))  # else set anew in each step
    ]
    return dict(sorted(suspects, key=lambda item: _LIKELIEST_FIRST.index(item[1][0])))


def _variables(start: Start, run: str, step: int) -> tuple[Variables, Variables]:
    noted = {row["step"]: row["variables"] for row in start.rows_of(run) if "variables" in row}
    return noted.get(step, {}), noted.get(step + 1, {})


def _change(was: str, now: str) -> str:
    return " loses its value" if "#" in was + now else f" goes from {was} to {now}"


def _keyword(name: str) -> str:
    return str(re.findall(r"[^\W\d]\w*", name)[-1])


def _shown(value: str | None) -> str:
    if value is None:
        return "absent"
    return f"digest {value[1:13]}" if value.startswith("#") else value
