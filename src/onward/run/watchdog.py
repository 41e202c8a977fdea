"""Notices that no step ends, says who is late, and ends a job that has hung so that it is restarted."""

import os
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import suppress

from onward.data.workers import SHOW_STACK, awaited_worker
from onward.distributed.heartbeats import Beat, Heartbeats
from onward.errors import OnwardError
from onward.redaction import redacted
from onward.run.callback import LoopCallback
from onward.run.context import RunContext
from onward.run.liveness import Liveness, all_stacks
from onward.run.stops import is_restarted_by_others, requeue_slurm_job
from onward.storage import lease
from onward.storage.interface import seconds_from

_SILENCE_SECONDS = 300.0
# As multiples of that:
_STILLNESS, _LATE, _LATE_AT_FIRST, _WATCHFUL, _BEAT = 6, 1 / 5, 2, 1 / 10, 1 / 30
_TIMES_THE_LONGEST = 10
_TICK_SECONDS = 0.25
_UNHEARD: Beat = {"doing": "unknown", "still": 0.0, "awaits_others": True, "is_attended": False}
# How long a stop waits for a batch. Together, the processes save more surely, so there it waits longer.
_PATIENCE_ALONE, _PATIENCE_TOGETHER = 1.0, 10.0


class WatchdogCallback(LoopCallback):
    """Runs a watchdog for as long as a loop does."""

    def __init__(self) -> None:
        self._silence = seconds_from("ONWARD_HANG_SECONDS", _SILENCE_SECONDS)
        self._watchdog: _Watchdog | None = None

    def before_loop(self, context: RunContext) -> None:
        self._watchdog = _Watchdog(context, self._silence)

    def after_loop(self, context: RunContext) -> None:
        self.after_close(None)

    def after_close(self, ending: object) -> None:
        if self._watchdog:
            self._watchdog.stop()
            self._watchdog = None


class _Watchdog:
    """Watches from a thread. Its clock leaves out times when the whole job was suspended."""

    def __init__(self, context: RunContext, silence: float) -> None:
        self._context, self._silence = context, silence
        self._rank, size = context.group.rank, context.group.size
        self._liveness = Liveness()
        self._now = self._stepped_at = self._moved_at = self._looked_at = self._longest = 0.0
        self._progress, self._has_stepped = self._steps(), False
        self._reported = 0.0
        self._heard: dict[int, tuple[int, float]] = {}
        self._interrupted: float | None = None
        self._stopped = threading.Event()
        self._heartbeats = Heartbeats(context.group, _BEAT * silence, self._beat) if size > 1 else None
        hangs = Counter(event["step"] for event in context.log.earlier_events if event["event"] == "hang")
        self._processes, (self._hangs, *_) = zip(
            *context.group.share("the start", (lease.this_process(), hangs)), strict=True
        )
        self._judges = sorted({0, min(1, size - 1), size - 1})  # the first of them that answers speaks
        self._thread = threading.Thread(target=self._watch, name="onward-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._heartbeats:
            self._heartbeats.stop()
        self._thread.join(1)

    def _watch(self) -> None:
        tick, last = min(_TICK_SECONDS, _BEAT * self._silence), time.monotonic()
        while not self._stopped.wait(tick):
            self._now, last = self._now + min(time.monotonic() - last, 8 * tick), time.monotonic()
            self._stop_if_a_batch_is_overdue()
            idle = self._now - self._stepped_at
            if (progress := self._steps()) != self._progress:
                self._progress, self._has_stepped, self._longest = progress, True, max(self._longest, idle)
                self._stepped_at = self._moved_at = self._now
                self._reported, self._heard, idle = 0.0, {}, 0.0
                self._liveness.forget()
            is_watchful = idle > _WATCHFUL * self._silence
            if self._heartbeats:
                self._heartbeats.is_listening = is_watchful and self._rank in self._judges
            if is_watchful and self._now - self._looked_at >= _BEAT * self._silence / 2:
                self._looked_at = self._now
                self._look(idle)

    def _steps(self) -> tuple[int, ...]:
        """A loop with no batches from Onward shows its steps only in its optimizers."""
        position = self._context.state.position
        return position.step, position.epoch, self._context.tracked.steps_of_all_optimizers

    def _stop_if_a_batch_is_overdue(self) -> None:
        context, since = self._context, self._context.account.since
        patience = _PATIENCE_TOGETHER if self._heartbeats else _PATIENCE_ALONE
        is_overdue = (
            context.stops.may_interrupt and since != self._interrupted and time.monotonic() - since > patience
        )
        if is_overdue and context.stops.is_wanted_now(context.checkpointer.writer.longest_seconds):
            self._interrupted = since
            context.stops.interrupt()

    def _beat(self) -> Beat:
        worker = awaited_worker()
        doing = (
            f"waiting for its loader worker {worker[0]} (pid {worker[1]})"
            if worker
            else self._context.account.activity
        )
        return {
            "doing": doing,
            "still": self._now - self._moved_at,
            "awaits_others": self._liveness.awaits_others(),
            "is_attended": self._liveness.is_attended(),
        }

    def _look(self, idle: float) -> None:
        if self._liveness.has_moved(self._context.account.activity == "training"):
            self._moved_at = self._now
        beats, silent = self._beats()
        is_working = any(
            beat["doing"] in ("validating", "sampling", "starting")
            and beat["still"] < _WATCHFUL * self._silence
            for beat in beats.values()
        )
        least = (_LATE if self._has_stepped else _LATE_AT_FIRST) * self._silence
        is_late = idle > max(least, _TIMES_THE_LONGEST * self._longest, 4 * self._reported)
        is_speaker = self._rank == next((rank for rank in self._judges if rank not in silent), None)
        if is_late and (silent or not is_working):
            self._reported = idle
            self._report(self._who_is_late(beats, silent) if is_speaker else None, idle)
        patience = self._silence * 2 ** self._hangs[self._context.state.position.step]
        frozen = {rank: seconds for rank, seconds in silent.items() if seconds > patience}
        is_still = all(beat["still"] > _STILLNESS * patience for beat in beats.values())
        is_unattended = is_restarted_by_others() and not any(beat["is_attended"] for beat in beats.values())
        if is_speaker and is_unattended and (frozen or is_still):
            self._end(self._who_is_late(beats, frozen), list(frozen), idle)

    def _beats(self) -> tuple[dict[int, Beat], dict[int, float]]:
        """Give each process's latest beat, and for how long any have been silent."""
        beats = {}
        if self._heartbeats and self._heartbeats.is_listening:
            heard = dict(enumerate(self._heartbeats.heard))
            for rank in range(len(self._processes)):
                number, beats[rank] = heard.get(rank, (-1, _UNHEARD))
                if self._heard.setdefault(rank, (number, self._now))[0] != number:
                    self._heard[rank] = number, self._now
        beats[self._rank] = self._beat()
        silences = {rank: self._now - since for rank, (_, since) in self._heard.items() if rank != self._rank}
        return beats, {rank: each for rank, each in silences.items() if each > 3 * _BEAT * self._silence}

    def _who_is_late(self, beats: dict[int, Beat], silent: dict[int, float]) -> str:
        late = {rank: f"has not answered for {seconds:.0f} s" for rank, seconds in silent.items()}
        busy = {rank: beat for rank, beat in beats.items() if not beat["awaits_others"]} or beats
        late = late or {rank: f"is {beat['doing']}" for rank, beat in busy.items()}
        named = [
            f"process {rank} (pid {self._processes[rank]['pid']} on {self._processes[rank]['host']}) {what}"
            for rank, what in list(late.items())[:4]
        ]
        return ", ".join(named) + f", and {len(late) - 4} more" * (len(late) > 4)

    def _report(self, late: str | None, idle: float) -> None:
        folder, name = self._context.folder, f"stacks/process-{self._rank}.txt"
        if late:
            when = f"no step has ended for {idle:.0f} s, at step {self._context.state.position.step}"
            _tell(f"{folder}: {when}: {late}. The stacks are in {folder.where('stacks')}.")
        with suppress(OSError):
            if worker := awaited_worker():
                os.kill(worker[1], SHOW_STACK)
        # On a thread, since the storage may be what hangs.
        writing = threading.Thread(target=self._write, args=(name, redacted(all_stacks())), daemon=True)
        writing.start()
        writing.join(_BEAT * self._silence)

    def _write(self, name: str, text: str) -> None:
        with suppress(OSError, OnwardError):
            self._context.folder.write(name, [text.encode(errors="replace")])

    def _end(self, late: str, frozen: list[int], idle: float) -> None:
        """Free the main thread if that is possible, since it may then save. Otherwise just leave."""
        context = self._context
        self._report(late, idle)
        _tell(f"{context.folder} has hung, and ends so that it can be restarted.")
        grace = _LATE * self._silence
        leaving = threading.Timer(
            max(grace, 10.0) + 2 * context.checkpointer.writer.longest_seconds, os._exit, (1,)
        )
        leaving.daemon = True
        leaving.start()
        with suppress(OnwardError):
            context.log.event("hang", context.state.position.step, reason=late)
        if context.spec.requeue:
            requeue_slurm_job()
        within_reach = [
            each for each in map(self._processes.__getitem__, frozen) if lease.has_ended(each) is False
        ]
        for process in within_reach:
            with suppress(OSError):
                os.kill(process["pid"], signal.SIGKILL)
        if not (within_reach or context.stops.interrupt()):
            os._exit(1)
        self._stopped.set()


def _tell(message: str) -> None:
    """Also in a process other than rank 0, which may be the one that hangs."""
    with suppress(OSError, ValueError):
        print(message, file=sys.stderr, flush=True)
