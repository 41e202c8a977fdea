"""Moves an `enumerate`, an `islice`, a `zip` or a progress bar around a resumed loop to where it stood."""

import gc
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from onward.checkpoint.discovery import interpreter
from onward.checkpoint.discovery.pieces import Lost
from onward.checkpoint.discovery.source import Source

_REPEATABLE = ("range_iterator", "list_iterator", "tuple_iterator", "count", "repeat")


def catch_up(loop: Iterator[Any], done: int, progress: Mapping[str, int], source: Source) -> Iterator[Lost]:
    """Count `done` items as given, and yield what cannot be set right. `progress` has Run's counters."""
    if not done and not source.lines_that_read("zip"):
        return

    def is_loop(value: Any) -> bool:
        return value is loop

    for frame in (each for each in interpreter.stack() if each.f_globals.get("__name__") == "tqdm.std"):
        variables = interpreter.variables_of(frame)
        if variables.get("n") == 0 and interpreter.wraps(bar := variables["self"], is_loop):
            bar.n = bar.initial = bar.last_print_n = done
            interpreter.set_variables(frame, {"n": done, "last_print_n": done})

    # As in `enumerate(batches, start=run.batch_index)`, which is right already.
    starts = {
        value + extra
        for line in source.lines_that_read("enumerate")
        for name, value in progress.items()
        for extra in (0, 1)
        if name in line.reads
    }
    for counter in interpreter.counters_around(is_loop):
        if type(counter) is not zip:
            counts = interpreter.counts_of(counter)
            is_due = counts[0] not in starts if type(counter) is enumerate else counts[0] == counts[1]
            interpreter.advance(counter, done * is_due)
            continue
        members = next(
            each
            for each in gc.get_referents(counter)
            if type(each) is tuple and isinstance(each[0], Iterator)
        )
        others = [each for each in members if not interpreter.wraps(each, is_loop)]
        for other in others:
            deque(islice(other, done), maxlen=0)
        if others and (
            others[0] is members[0] or any(type(each).__name__ not in _REPEATABLE for each in others)
        ):
            fault = "joins the batches with an iterator whose place may not come back"
            yield Lost("zip", None, fault, "Use enumerate, or put both in one data set.", True)
