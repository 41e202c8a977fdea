"""The drill, with its starts forked: a new interpreter for each would take minutes over all recipes."""

import os
import random
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest

from onward.loop.orders import DRILL_VARIABLE, stand_in
from onward.tools.drill.drill import _Drill
from onward.tools.drill.starts import Start
from processes import Outcomes, call, command, together
from runs import contents

on_one_process_and_from_two_to_one = pytest.mark.parametrize("processes", [(1,), (2, 1)], ids=["1", "2-1"])


class _ForkingDrill(_Drill):
    def _start(self, series, number, order):
        directory = self._scratch / series / f"start-{number + 1}"
        directory.mkdir(parents=True)
        order.write(directory)
        with patch.dict(os.environ, {DRILL_VARIABLE: str(directory)}):
            count = self._count(number)
            outcomes = (
                together(count, command, *self._command)
                if count > 1
                else Outcomes([call(command, *self._command)])
            )
        (directory / "output.txt").write_text(outcomes.err)
        self.latest = Start(directory, max(outcomes.statuses, key=abs), 0.0)
        return self.latest


def assert_passes_the_drill(processes, *arguments):
    """`arguments` follow `onward train`. Returns the samples, which must be byte-equal too."""
    lines, scratch = [], Path(tempfile.mkdtemp(prefix="drill-", dir=Path.cwd()))
    drill = _ForkingDrill(["train", *arguments, "slices=2", "threads=1"], processes, scratch, lines.append)

    assert drill.run(2, random.Random(0)), "\n".join(lines)

    assert sum(line.startswith("Kill") for line in lines) == 2
    run = next(drill.latest.boundaries())
    assert run["step"] > 0  # starting over would also be equal
    folders = [stand_in(scratch / series / "start-1", run["run"]) for series in ("undisturbed", "killed")]
    ours, theirs = ({path.name: data for path, data in contents(f / "samples").items()} for f in folders)
    assert ours == theirs
    return ours
