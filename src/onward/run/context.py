"""Opens a run: takes the folder, restores the state and builds the parts of the loop. Closes it again."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch

from onward import seeds
from onward.checkpoint.cadence import latest_cost
from onward.checkpoint.checkpointer import Checkpointer
from onward.checkpoint.frozen import frozen_for
from onward.checkpoint.layout import explained, require_run_or_empty
from onward.checkpoint.restorer import Restorer
from onward.checkpoint.staging import StateStager
from onward.checkpoint.tracked import Tracked
from onward.checkpoint.writer import Writer
from onward.data.plan import Position
from onward.distributed.group import Group, PeerLost
from onward.distributed.launch import join
from onward.errors import OnwardError, headline
from onward.metrics.account import Account
from onward.metrics.progress import mute, say
from onward.metrics.reducer import MetricReducer
from onward.metrics.trackers.sidecars import Ending
from onward.run import ranks
from onward.run.callback import Callback, Callbacks
from onward.run.data_check import DataCheck
from onward.run.exits import show_errors_briefly
from onward.run.hub_kernels import drop_hub_kernels
from onward.run.kill_plan import drill_directory, where_to_run
from onward.run.run_log import RunLog, SilentRunLog
from onward.run.seeding import RunSeed
from onward.run.spec import RunSpec
from onward.run.state import LoopState, Phase
from onward.run.stops import Stops, slurm_seconds_left
from onward.script_seeds import reseeded, script_seed
from onward.storage.folder import Folder, open_folder
from onward.storage.lock import Lock

if TYPE_CHECKING:
    from onward.run.run import Run

_open: dict[str, RunContext] = {}  # by folder
_own: WeakSet[RunContext] = WeakSet()  # those that this process has opened
os.register_at_fork(after_in_child=_own.clear)


class RunContext:
    """Holds the parts of an open run, which the loop and Onward's own callbacks work with."""

    def __init__(self, run: Run, spec: RunSpec, objects: Mapping[str, Any], callbacks: Callbacks) -> None:
        self.run = run
        self.account = Account()
        self.callbacks = callbacks
        self.spec = spec
        self.group = group = join()
        self.is_sharded = False
        """The loop sums onto shards, so that no process could save alone."""
        show_errors_briefly()
        mute(not group.is_rank_zero)
        script = spec.task.script_seed if spec.task else script_seed()
        named = script.given if spec.seed is None and script.is_binding else spec.seed
        ranks.require_alike(group, {"dir": os.fspath(spec.location), "seed": named})
        script = group.share("the start", script)[0]
        self.folder = folder = group.on_each("the start", lambda: open_folder(where_to_run(spec.location)))
        limits = [] if drill_directory() else [spec.seconds_left, slurm_seconds_left()]
        self.stops = Stops(min((seconds for seconds in limits if seconds is not None), default=None))
        if earlier := _open.get(folder.key):  # a notebook cell that is run again
            earlier.close()

        with ExitStack() as held, explained(folder, "open"):
            self.tracked = tracked = held.enter_context(
                closing(Tracked(objects, _without_state(objects), not spec.task))
            )
            never_left_out = spec.task.never_left_out if spec.task else ()
            stager = StateStager(tracked, frozen_for(tracked, spec.saving.leave_out_frozen, never_left_out))
            drop_hub_kernels(tracked.modules.values())
            lock = _lock(group, folder, held)
            restorer = Restorer(
                group,
                folder,
                tracked,
                spec.identity,
                spec.accept_changes,
                spec.saving.leave_out_frozen is True,
            )
            self.seed = RunSeed.choose(spec.seed, script, restorer.newest)
            if not spec.task:
                self.seed.remake_splits(script)
            threads = group.share(
                "the start", spec.threads or restorer.earlier("threads", torch.get_num_threads())
            )[0]
            restorer.require({"seed": self.seed.value, "threads": threads})
            torch.set_num_threads(threads)
            unlike_machines = ranks.unlike_machines(group)
            self.held = held.pop_all()
            """What is released when the run closes."""

        manifest, self.state = restorer.newest, LoopState()
        self._take_state(restorer, [])
        if manifest:
            stager.frozen.resume(manifest)
        self.log = (RunLog if lock else SilentRunLog)(folder, restorer, spec, unlike_machines, self.account)
        if lock:
            self.log.read_history(lock.earlier)
        self.metrics = MetricReducer(group, manifest.log.window if manifest else {}, self.log.write_row)
        writer = Writer(group, folder, lock, self.log, stager, spec.saving.keep, manifest, not spec.task)
        writer.cost = latest_cost(self.log.earlier_events)
        self.checkpointer = Checkpointer(group, spec.saving, restorer, writer, self.account)
        self.data_check = DataCheck(group, restorer, tracked.found)
        if lock:
            lock.step = lambda: self.state.position.step
        _open[folder.key] = self
        _own.add(self)
        callbacks.call("on_open", self)
        seeds.set_now(self.state.moment)
        self.seed.begin(script, is_named=spec.seed is not None)

    @property
    def is_forked(self) -> bool:
        """Whether this is a forked loader worker's copy, which stands still."""
        return self not in _own

    @property
    def order_seed(self) -> int:
        """The seed of the data's order. Each loop counts its epochs from 0, and must not repeat an order."""
        salt = self.state.salt
        return int.from_bytes(seeds.entropy((self.seed.value, "loop", *salt), 6)) if salt else self.seed.value

    def begin_loop(self, objects: Mapping[str, Any], is_next: bool) -> None:
        """Track `objects` from here on, and restore what the loop that begins has saved."""
        state, checkpointer = self.state, self.checkpointer
        ends = [*state.loop_ends, state.position.step] if is_next else []
        checkpointer.writer.wait()
        self.tracked.begin_again(objects, _without_state(objects))
        drop_hub_kernels(self.tracked.modules.values())
        with explained(self.folder, "open"):
            checkpointer.restorer.restore_loop(len(ends))
        self._take_state(checkpointer.restorer, ends)
        checkpointer.needs_same_processes = False
        self.data_check = DataCheck(self.group, checkpointer.restorer, self.tracked.found)
        seeds.set_now(state.moment)
        if ends:
            self.log.begin_later_loop(len(ends), state.position.step)

    def _take_state(self, restorer: Restorer, ends: list[int]) -> None:
        """Stand where the checkpoint of the loop after `ends` does, or else at its start."""
        manifest, newest = restorer.manifest, restorer.newest
        state = LoopState(Position(ends[-1] if ends else 0), loop_ends=ends)
        state = LoopState.resumed_from(manifest.progress) if manifest else state
        state.is_past = newest is not None and len(ends) < len(newest.progress.loop_ends)
        state.ended_for_good |= state.is_past and not manifest
        vars(self.state).update(vars(state))

    def settle_seed(self) -> None:
        """Let a new run take a seed that the script has set between `Run(...)` and the loop."""
        restorer = self.checkpointer.restorer
        is_open = self.spec.seed is None and not restorer.newest
        if is_open and (late := self.group.share("the start", reseeded())[0]):
            self.seed.settle(late.value)
            restorer.require({"seed": late.value})

    def seed_code(self, purpose: str, *numbers: int) -> None:
        """Seed the stretch of the user's code that runs next."""
        seeds.set_now(self.state.moment)
        seeds.seed_globals(self.seed.value, purpose, *numbers)

    def note_failure(self, error: BaseException) -> None:
        if self.state.phase is not Phase.CLOSED:
            self.state.phase = Phase.FAILED
            with suppress(OnwardError):
                if self.log.is_open:
                    self.log.event("fail", self.state.position.step, reason=headline(error))

    def close(self) -> None:
        """Wait for the writer, complete the logs and release the folder. A forked copy does nothing."""
        if not self.is_forked and self.state.phase is not Phase.CLOSED:
            try:
                self.callbacks.close(self.run)
            finally:
                self._release()

    def _release(self) -> None:
        phase, self.state.phase = self.state.phase, Phase.CLOSED
        if phase is Phase.CLOSED:
            return
        del _open[self.folder.key]
        with self.held:
            self.held.callback(lambda: self.callbacks.call("after_close", self._ending(phase)))
            self.held.callback(self.stops.stop_listening)
            self.held.callback(self.checkpointer.writer.close)
            if self.stops.is_urgent:
                return
            self.held.callback(self.log.close)
            if phase in (Phase.RUNNING, Phase.ENDED) and not self.state.was_interrupted:
                self.log.release()
            with suppress(*[PeerLost] * (phase is Phase.FAILED)):
                self.checkpointer.writer.wait()
            if phase is not Phase.FAILED:
                self.metrics.settle_without_a_boundary(self.folder.key)
            if phase in (Phase.REPLAYING, Phase.STARTING, Phase.RUNNING):
                self._note_leaving()

    def _note_leaving(self) -> None:
        saved, step = self.checkpointer.saved, self.state.position.step
        if saved and saved.step < step and not self.state.was_interrupted:
            say(
                f"{self.folder}: the loop was left at step {step}, and last saved at step {saved.step}. "
                "To end a run early and save it, call run.finish()."
            )
        if self.log.is_open:
            self.log.event("leave", step)

    def _ending(self, phase: Phase) -> Ending | None:
        if self.stops.is_urgent:
            return None
        if phase is Phase.FAILED or (phase is Phase.ENDED and self.checkpointer.writer.fault):
            return "failed"
        return "stopped" if phase is Phase.STOPPED else "finished" if phase is Phase.ENDED else "left"


def _without_state(objects: Mapping[str, Any]) -> list[str]:
    """Name the callbacks that do not say what their state is."""
    return [name for name, o in objects.items() if isinstance(o, Callback) and not hasattr(o, "state_dict")]


def _lock(group: Group, folder: Folder, held: ExitStack) -> Lock | None:
    """Take the folder in rank 0, which alone gets the lock."""
    taken: list[Lock] = []

    def take() -> None:
        with explained(folder, "open"):
            require_run_or_empty(folder)
            taken.append(Lock(folder, say))
            held.callback(taken[0].release)
            folder.fetch_logs()

    group.on_rank_zero("the start", take)
    return taken[0] if taken else None
