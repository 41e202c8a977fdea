"""The drill, with its starts forked: a new interpreter for each would add minutes to the tests."""

import tempfile
from pathlib import Path

import pytest

import internals
from processes import Outcomes, call, command, script, together
from runs import contents

on_one_process_and_from_two_to_one = pytest.mark.parametrize("processes", [(1,), (2, 1)], ids=["1", "2-1"])


def in_each_mode(modes):
    """Give `mode` and `processes`. All go from two processes to one and back. The first also runs alone."""
    cases = [(next(iter(modes)), (1,)), *((mode, (2, 1)) for mode in modes)]
    ids = ["-".join(map(str, (mode, *processes))) for mode, processes in cases]
    return pytest.mark.parametrize(("mode", "processes"), cases, ids=ids)


def _forked(*job):
    return lambda count: together(count, *job) if count > 1 else Outcomes([call(*job)])


def why_it_fails_the_drill(path):
    """What the drill says of a script, after one kill."""
    passed, lines, _, _ = internals.drill(_forked(script, path), (), 1, Path("drill").resolve())

    assert not passed, "\n".join(lines)

    return "\n".join(lines)


def assert_passes_the_drill(processes, *arguments):
    """`arguments` follow `onward train`. Returns the samples, which must be byte-equal too."""
    scratch = Path(tempfile.mkdtemp(prefix="drill-", dir=Path.cwd()))
    training = _forked(command, "train", *arguments, "slices=2", "threads=1")

    passed, lines, resumed_at, folders = internals.drill(training, processes, 2, scratch)

    assert passed, "\n".join(lines)
    assert sum(line.startswith("Kill") for line in lines) == 2
    assert resumed_at > 0  # starting over would also be equal
    ours, theirs = ({path.name: data for path, data in contents(f / "samples").items()} for f in folders)
    assert ours == theirs
    return ours
