"""The drill, from the undisturbed run to the verdict."""

import random
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from onward.errors import OnwardError
from onward.metrics.jsonl import METRICS
from onward.run.kill_plan import KillPlan, stand_in
from onward.tools.drill.diagnosis import (
    DEPENDS_ON_PROCESSES,
    found_that_ends_otherwise,
    what_differs,
    why_not_deterministic,
    why_not_resumable,
)
from onward.tools.drill.differences import Difference, first_difference
from onward.tools.drill.real_folders import RealFolders
from onward.tools.drill.starts import Start, start

Report = Callable[[str], None]
_TORCHRUN = (
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--no-python",
)


def drill(command: Sequence[str], kills: int, seed: int, processes: Sequence[int], report: Report) -> bool:
    """Whether the killed run equals the undisturbed one. If not, the scratch folder is left to look at.

    The starts of each run take their numbers of `processes` in turn. With none, the command is run as it is.
    """
    scratch = Path(tempfile.mkdtemp(prefix="onward-drill-"))
    verdict = None
    try:
        verdict = _Drill(command, processes, scratch, report).run(kills, random.Random(seed))
        return verdict
    finally:
        if verdict is False:
            report(f"\nThe runs and their output are in {scratch}.")
        else:
            shutil.rmtree(scratch, ignore_errors=True)


class _Drill:
    """Starts the command undisturbed and with kills, and compares the two."""

    def __init__(
        self, command: Sequence[str], processes: Sequence[int], scratch: Path, report: Report
    ) -> None:
        self._command = command
        self._processes = processes
        self._scratch = scratch
        self._report = report

    def run(self, kills: int, chance: random.Random) -> bool:
        undisturbed = self._start("undisturbed", 0, KillPlan())
        if undisturbed.status:
            raise OnwardError(
                f"The command fails with no kill (status {undisturbed.status}):\n\n{undisturbed.last_words}"
                "\n\nIf it uses its run folder by name, use run.dir: the drill puts the run elsewhere."
            )
        rows = undisturbed.boundaries()
        steps = list(dict.fromkeys((row["run"], row["step"]) for row in rows if not row["ended"]))
        if not steps:
            raise OnwardError("The command took no step with onward.Run, so there is nothing to drill.")
        self._report(f"Undisturbed: {len(steps)} steps{self._on(0)} in {undisturbed.seconds:.1f} s.")

        runs = dict.fromkeys(run for run, _ in steps)
        with RealFolders(runs) as real:
            starts = self._killed_starts(_choose_kills(steps, kills, chance), real)
        if strays := [row["run"] for s in starts for row in s.boundaries() if row["run"] not in runs]:
            self._report(
                f"\nNOT EXACT. The command trains in another folder at each start, so it never resumes:\n\n"
                f"  {steps[0][0]}\n  {strays[0]}\n\nLet the settings alone decide the folder's name."
            )
            return False
        if real.removed:
            self._report(
                f"\nNOT EXACT. The command removes or renames {real.removed[0]} when it starts, so it never "
                "resumes. Leave the run folder as it is."
            )
            return False
        failed = starts[-1].status != 0
        if difference := first_difference(undisturbed, starts, whole=not failed):
            self._report(f"\nNOT EXACT. {self._explain(difference, undisturbed)}")
        elif failed:
            self._report(
                f"\nNOT EXACT. The restart fails (status {starts[-1].status}):\n\n{starts[-1].last_words}"
            )
        else:
            size = sum((stand_in(undisturbed.directory, run) / METRICS).stat().st_size for run in runs)
            self._report(
                f"\nExact. After {len(starts) - 1} kill{'s' * (len(starts) != 2)}, all tracked state at each "
                f"of the {len(steps)} steps and all {size:,} bytes of {METRICS} equal the undisturbed run's."
            )
            for line in found_that_ends_otherwise(undisturbed, starts[-1]):
                self._report(line)
        return not (difference or failed)

    def _killed_starts(self, orders: list[KillPlan], real: RealFolders) -> list[Start]:
        starts: list[Start] = []
        for number, order in enumerate([*orders, KillPlan()]):
            starts.append(latest := self._start("killed", number, order))
            if number and (first := next(latest.rows_of(orders[number - 1].run), None)):
                self._report(f"  The same command went on from step {first['step']}{self._on(number)}.")
            real.stand_for({row["run"] for row in latest.boundaries()})
            if not latest.was_killed:
                break
            assert order.kill_at is not None
            when = (
                f"as step {order.kill_at} was saved" if order.during_save else f"in step {order.kill_at + 1}"
            )
            self._report(f"Kill {number + 1}: SIGKILL {when}.")
        return starts

    def _explain(self, difference: Difference, undisturbed: Start) -> str:
        """A second undisturbed run tells state that was lost from results that never repeat."""
        resumed_at = next(difference.start.rows_of(difference.run), {"step": 0})["step"]
        # It need not go far past the difference. The save writes its log out.
        enough = difference.step + 1
        order = KillPlan(difference.run, save_at=enough, kill_at=enough)
        again = self._start("undisturbed-again", 0, order)
        if unrepeatable := first_difference(undisturbed, [again], whole=False):
            cause = why_not_deterministic(unrepeatable, undisturbed, again)
            return f"{what_differs(unrepeatable, 'undisturbed again')}\n\n{cause}"
        cause = why_not_resumable(difference, resumed_at, undisturbed)
        if len(set(self._processes)) > 1:
            cause += f"\n{DEPENDS_ON_PROCESSES}"
        return f"{what_differs(difference, 'killed')}\n\n{cause}"

    def _start(self, series: str, number: int, order: KillPlan) -> Start:
        command, directory = self._command, self._scratch / series / f"start-{number + 1}"
        if (count := self._count(number)) > 1:
            command = [*_TORCHRUN, f"--nproc-per-node={count}", f"--log-dir={directory}", *command]
        return start(command, directory, order)

    def _count(self, number: int) -> int:
        return self._processes[number % len(self._processes)] if self._processes else 1

    def _on(self, number: int) -> str:
        count = self._count(number)
        return f" on {count} process{'es' * (count > 1)}" if self._processes else ""


def _choose_kills(steps: list[tuple[str, int]], kills: int, chance: random.Random) -> list[KillPlan]:
    """Each kill follows a save made since the kill before it. Every second one falls in a further save."""
    places = range(1, len(steps)) if len(steps) > 1 else [0]
    orders, previous = [], 0
    for number, place in enumerate(sorted(chance.sample(places, min(kills, len(places))))):
        run, step = steps[place]
        during_save = number % 2 == 1
        since = [
            at for name, at in steps[previous + (not during_save) : place + (not during_save)] if name == run
        ]
        orders.append(KillPlan(run, chance.choice(since or [step]), step, during_save, chance.random()))
        previous = place
    return orders
