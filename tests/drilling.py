"""The drill, with its starts forked: a new interpreter for each would add minutes to the tests."""

import os
import random
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest

from onward.run.kill_plan import DRILL_VARIABLE, stand_in
from onward.tools.drill.drill import _Drill
from onward.tools.drill.starts import Start
from processes import Outcomes, call, command, script, together
from runs import contents

on_one_process_and_from_two_to_one = pytest.mark.parametrize("processes", [(1,), (2, 1)], ids=["1", "2-1"])


class _ForkingDrill(_Drill):
    """Its command is a function and that function's arguments."""

    def _start(self, series, number, order):
        directory = self._scratch / series / f"start-{number + 1}"
        directory.mkdir(parents=True)
        order.write(directory)
        with patch.dict(os.environ, {DRILL_VARIABLE: str(directory)}):
            count = self._count(number)
            outcomes = together(count, *self._command) if count > 1 else Outcomes([call(*self._command)])
        (directory / "output.txt").write_text(outcomes.err)
        self.latest = Start(directory, max(outcomes.statuses, key=abs), 0.0)
        return self.latest


def why_it_fails_the_drill(path):
    """What the drill says of a script, after one kill."""
    lines = []
    drill = _ForkingDrill([script, path], (), Path("drill").resolve(), lines.append)

    assert not drill.run(1, random.Random(0)), "\n".join(lines)

    return "\n".join(lines)


def assert_passes_the_drill(processes, *arguments):
    """`arguments` follow `onward train`. Returns the samples, which must be byte-equal too."""
    lines, scratch = [], Path(tempfile.mkdtemp(prefix="drill-", dir=Path.cwd()))
    training = [command, "train", *arguments, "slices=2", "threads=1"]
    drill = _ForkingDrill(training, processes, scratch, lines.append)

    assert drill.run(2, random.Random(0)), "\n".join(lines)

    assert sum(line.startswith("Kill") for line in lines) == 2
    run = next(drill.latest.boundaries())
    assert run["step"] > 0  # starting over would also be equal
    folders = [stand_in(scratch / series / "start-1", run["run"]) for series in ("undisturbed", "killed")]
    ours, theirs = ({path.name: data for path, data in contents(f / "samples").items()} for f in folders)
    assert ours == theirs
    return ours
