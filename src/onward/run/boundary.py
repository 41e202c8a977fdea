"""The one place between two steps where a run restores, saves and stops.

Several processes pass it together. Each may have had a signal, or been told to keep or finish, so they
first `meet` and agree.
"""

import os
import re
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch

from onward import seeds
from onward.checkpoint.layout import require_run_or_empty
from onward.checkpoint.manifest import Manifest, Progress
from onward.checkpoint.restorer import Restorer
from onward.checkpoint.staging import StateStager
from onward.checkpoint.tracked import Tracked
from onward.checkpoint.writer import Writer
from onward.data.plan import Limits, Position
from onward.distributed.group import PeerLost
from onward.distributed.launch import join
from onward.errors import OnwardError, RunFailure, headline
from onward.intervals import Interval
from onward.metrics.progress import mute, say
from onward.metrics.reducer import MetricReducer
from onward.metrics.trackers.sidecars import Ending
from onward.run import ranks as team
from onward.run import slurm
from onward.run.drill_callback import DrillCallback
from onward.run.exits import Exit
from onward.run.hub_kernels import drop_hub_kernels
from onward.run.kernels import Kernels
from onward.run.kill_plan import Location, drill_directory, run_name, where_to_run
from onward.run.run_file import RunFile
from onward.run.run_log import RunLog, SilentRunLog, explained
from onward.run.seeding import RunSeed
from onward.run.spec import Options, TrainerLink
from onward.run.stops import Stopped, Stops
from onward.script_seeds import reseeded, script_seed, seed_for_script
from onward.storage.folder import open_folder
from onward.storage.lock import Lock

_USUAL_INTERVAL = Interval(seconds=600)
_FREE_SAVING_SECONDS, _SAVING_SHARE = 1.0, 0.05
_open_by_folder: dict[str, "Boundary"] = {}
_all: "WeakSet[Boundary]" = WeakSet()


def _note_fork() -> None:
    for boundary in _all:
        boundary.is_forked = True


os.register_at_fork(after_in_child=_note_fork)


class Boundary:
    def __init__(
        self, location: Location, objects: Mapping[str, Any], options: Options, link: TrainerLink
    ) -> None:
        self.group = group = join()
        mute(not group.is_rank_zero)
        script = link.script_seed or script_seed()
        named = script.given if options.seed is None and script.is_binding else options.seed
        team.require_alike(group, {"dir": os.fspath(location), "seed": named})
        self._script = script = group.share("the start", script)[0]
        self.folder = folder = group.on_each("the start", lambda: open_folder(where_to_run(location)))
        drill = drill_directory()
        self.probe = DrillCallback(drill, run_name(location), group) if drill else None
        limits = [options.time_limit and options.time_limit - link.seconds_spent, slurm.seconds_left()]
        self.stops = Stops(None if drill else min((s for s in limits if s is not None), default=None))
        self._options = options
        self.link = link
        self.is_forked = False
        """Whether this is a loader worker's copy, which stands still."""
        _all.add(self)
        if earlier := _open_by_folder.get(folder.key):  # a notebook cell that is run again
            earlier.close()
        with ExitStack() as held, explained(folder, "open"):
            self.tracked = Tracked(objects)
            held.callback(self.tracked.close)
            stager = StateStager(
                self.tracked, options.leave_out_frozen, link.changed_only_by_updates, link.never_left_out
            )
            drop_hub_kernels(self.tracked.modules.values())
            group.on_rank_zero("the start", lambda: self._take_folder(held))
            identity = {**({} if options.seed is None else {"seed": options.seed}), **link.identity}
            self.resume = Restorer(group, folder, self.tracked, identity, options)
            self.seed = RunSeed.choose(options.seed, script, self.resume.manifest)
            threads = options.threads or self.resume.earlier("threads", torch.get_num_threads())
            threads = group.share("the start", threads)[0]
            self.resume.require({"seed": self.seed.value, "threads": threads})
            torch.set_num_threads(threads)
            self._kernels = held.enter_context(closing(Kernels()))
            self.choose_kernels()
            unlike_machines = team.unlike_machines(group)
            self._held = held.pop_all()
        manifest = self.resume.manifest
        kind, run_file = RunLog if group.is_rank_zero else SilentRunLog, RunFile(folder, link.task is None)
        self.journal = kind(folder, self.resume, run_file, unlike_machines)
        self.logbook = MetricReducer(group, manifest.log.window if manifest else {}, self.journal.write_row)
        self.saver = Writer(
            group,
            folder,
            lambda: self._lock.check(),
            self.journal,
            self.tracked,
            stager,
            options.keep,
            manifest,
            link.task is None,
        )
        self.position = _position(manifest.progress) if manifest else Position()
        if group.is_rank_zero:
            self.journal.reached = self._lock.earlier.get("step", 0)
            self._lock.step = lambda: self.position.step
        self.epoch_begun = bool(manifest and manifest.progress.epoch_begun)
        self.ended_for_good = bool(manifest and manifest.progress.ended_for_good)
        self.needs_same_processes = False
        self.is_replaying = manifest is not None
        """The code now running ran before the checkpoint was taken, so its effects are dropped."""
        self.was_interrupted = False
        """An exception has left a loop, and no step or epoch has begun since."""
        self.is_closed = False
        self._names_to_keep: set[str] = set()
        self._saved = manifest.progress if manifest else None
        self._saved_at = self._opened_at = time.monotonic()
        self._since_save = 0.0
        self.is_stopping = False
        self._kept = dict(manifest.kept) if manifest else {}
        self._is_first = True
        self._has_ended = self._has_failed = False
        self.fault: str | None = None
        _open_by_folder[folder.key] = self
        self.leave_loops: Callable[[], None] = lambda: None
        self.exit = Exit(self._close_at_exit, self.note_failure)
        self.seed.pass_on(script)
        # The seed may yet change, and the code before the loop must draw the same after a restart.
        origin = self.seed.origin
        seeds.set_now(seeds.Moment(self.position.step, self.position.epoch))
        seed_for_script(origin.script if origin and options.seed is None else self.seed.value, "start")

    def choose_kernels(self) -> None:
        if self._options.deterministic:
            self._kernels.make_deterministic()

    def settle_seed(self) -> None:
        """A new run also takes a seed that the script has set between `Run(...)` and the loop."""
        is_open = self._options.seed is None and not self.resume.manifest
        if is_open and (late := self.group.share("the start", reseeded())[0]):
            self.seed.value = late.value
            self.seed.pass_on(self._script)
            self.resume.require({"seed": late.value})

    def keep(self, name: str) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"(?!last$|step-)[^\W\d][\w.-]*", name):
            raise OnwardError(
                f"{name!r} cannot name a checkpoint. Use a word other than 'last', such as 'best'."
            )
        if self._has_ended:
            self.saver.amend_newest(name, self.ended_for_good)
        elif not self.is_replaying:
            self._names_to_keep.add(name)
            if self.link.task is None:  # the trainer calls this at the boundary itself
                self.saver.keeper.note(name)

    def finish(self, loop_was_left: bool) -> None:
        self.ended_for_good = True
        if self._has_ended:
            self.saver.amend_newest(None, ended_for_good=True)
        elif loop_was_left:
            self.end_after_a_break()

    def end_after_a_break(self) -> None:
        try:
            self.at_end()
        except PeerLost as lost:
            raise RunFailure(
                f"{lost}\nThe end was not saved. With a `break`, every process must call run.finish()."
            ) from lost

    def before_epochs(self) -> None:
        if self.is_replaying:
            self.resume.restore_again()
            self.is_replaying = self.epoch_begun

    def before_epoch(self) -> None:
        self.tracked.begin_epoch(self.is_replaying)
        self.epoch_begun = True

    def after_epoch(self, own_steps: int) -> None:
        self.tracked.end_epoch()
        self.position = replace(self.position.next_epoch(), step=self.position.step + own_steps)
        self.epoch_begun = self.is_replaying = False

    def meet(self, occasion: str, has_work_ahead: bool = False) -> None:
        self.stops.longest_save = self.saver.longest_seconds
        if has_work_ahead:
            self.stops.is_due()
        since_save = time.monotonic() - self._saved_at
        own = (self.stops.signal, since_save, self._names_to_keep, self.ended_for_good, self.logbook.outbox())
        everyone = self.group.share(f"{occasion} after step {self.position.step}", own)
        signals, (self._since_save, *_), names, endings, outboxes = zip(*everyone, strict=True)
        self.stops.signal = next(filter(None, signals), self.stops.signal)
        self.is_stopping = any(signals)
        self._names_to_keep.update(*names)
        self.ended_for_good = any(endings)
        self.logbook.settle(outboxes)

    def should_stop(self) -> bool:
        """For long work between steps. All processes must ask together."""
        self.meet("a validation", has_work_ahead=True)
        return self.is_stopping

    def before_step(self, is_epoch: bool = False) -> None:
        """With `is_epoch`, the user's own loader gives the batches, and a whole epoch comes next."""
        self.saver.check()
        self._arrive(ended=False)
        if self.ended_for_good:  # by the trainer, just now
            return
        position = self.position
        is_due = self._is_epoch_due() if is_epoch else self._is_step_due()
        if self.is_stopping:
            self._stop()
        if is_due or self._has_news():
            self.save(ended=False)
        self._is_first = False
        if self.probe:
            self.probe.obey(position.step, lambda: self.save(ended=False), self.saver.wait)

    def _is_step_due(self) -> bool:
        position, every = self.position, self._options.save_every or _USUAL_INTERVAL
        is_new = self._saved is None or self._saved.step != position.step
        return is_new and every.is_due(position.step, position.epoch, position.batch_index, self._since_save)

    def _is_epoch_due(self) -> bool:
        position, every = self.position, self._options.save_every
        if self._saved is None or self._saved.epoch == position.epoch:
            return self._saved is None
        if every is None:  # at each epoch's end, unless they are so short that saving would slow the run
            spent = self.saver.stalled_seconds - _FREE_SAVING_SECONDS
            return self.group.share("a save", spent <= _SAVING_SHARE * (time.monotonic() - self._opened_at))[
                0
            ]
        if every.steps:
            return position.step // every.steps > self._saved.step // every.steps
        return every.is_due(position.step, position.epoch, 0, self._since_save)

    def at_end(self) -> None:
        self.meet("the end")
        self.logbook.end_step(self.position.step, ends_window=True)
        self.meet("the end")
        self._arrive(ended=True)
        if self.is_stopping:
            self._stop()
        if self._saved != self._progress(ended=True) or self._has_news():
            self.save(ended=True)
        self.saver.wait()
        self.meet("the end")
        if self.is_stopping:  # by a signal during that save, and whatever follows the loop must not begin
            self._leave()
        self._has_ended = True
        self.fault = self.group.share("the end", self.saver.fault)[0]
        if self.fault is None:
            self.journal.event("finish", self.position.step, **self.journal.pace(self.position.step))
            return
        failure = RunFailure(
            f"{self.folder} has failed: {self.fault}.\n`onward check` lists its healthy checkpoints."
        )
        if self.link.task is not None:
            raise failure
        say(str(failure))  # a search over settings must go on to its next run
        self.journal.event("fail", self.position.step, reason=self.fault)

    def require_open(self) -> None:
        self.exit.raise_put_off()
        if self.is_closed:
            raise OnwardError(f"This Run on {self.folder} is closed. Make a new one to go on.")

    def note_failure(self, error: BaseException) -> None:
        self._has_failed = True
        if self.journal.is_open and not self.is_closed:
            with suppress(OnwardError):
                self.journal.event("fail", self.position.step, reason=headline(error))

    def _close_at_exit(self) -> None:
        if not self.is_forked:
            self.leave_loops()
        self.close()

    def close(self) -> None:
        if self.is_closed or self.is_forked:
            return
        if self.probe and not (self._has_ended or self._is_first or self._has_failed):  # left by `break`
            self.probe.trace(self.position, self.tracked, self._kept, ended=True)
        self.is_closed = True
        del _open_by_folder[self.folder.key]
        self.exit.cancel()
        with self._held:
            self._held.callback(lambda: self.journal.end_trackers(self._ending()))
            self._held.callback(self.stops.stop_listening)
            self._held.callback(self.saver.close)
            if not self.stops.is_urgent:
                self._held.callback(self.journal.close)
                with suppress(*[PeerLost] * self._has_failed):
                    self.saver.wait()
                if not self._has_failed:
                    self.logbook.settle_without_a_boundary(self.folder.key)
                    self._mention_unsaved_steps()
                    if self.journal.is_open and not self._has_ended:
                        self.journal.event("leave", self.position.step)

    def _ending(self) -> Ending | None:
        if self.stops.is_urgent:
            return None
        if self._has_failed or self.fault:
            return "failed"
        return "stopped" if self.is_stopping else "finished" if self._has_ended else "left"

    def _mention_unsaved_steps(self) -> None:
        if self._saved and self._saved.step < self.position.step and not self.was_interrupted:
            say(
                f"{self.folder}: the loop was left at step {self.position.step}, and last saved at "
                f"step {self._saved.step}. To end a run early and save it, call run.finish()."
            )

    def _take_folder(self, held: ExitStack) -> None:
        with explained(self.folder, "open"):
            require_run_or_empty(self.folder)
            self._lock = Lock(self.folder, say)
            held.callback(self._lock.release)
            self.folder.fetch_logs()

    def _arrive(self, ended: bool) -> None:
        if self.is_replaying:
            self.resume.restore_again()
            self.is_replaying = False
        if self._is_first:
            team.require_alike(self.group, self.resume.identity | self.resume.hyperparameters.built)
            if not (self.resume.manifest or self.needs_same_processes):
                team.start_alike(self.group, self.tracked)
            self.journal.begin_training([] if self.probe else self._options.trackers)
        self.link.between_steps(ended)
        for operation in self._kernels.nondeterministic:
            self.journal.note_inexact(self.position.step, f"{operation} has no deterministic kernel")
        if self.probe and (ended or not self.ended_for_good):
            self._kept |= dict.fromkeys(self._names_to_keep, self.position.step)
            if self.link.best:
                self._kept = {name: at for name, at in self._kept.items() if not name.startswith("best")}
                self._kept |= self.link.best()
            self.probe.trace(self.position, self.tracked, self._kept, ended)

    def _has_news(self) -> bool:
        # A fork accepts changes at its first start alone, so that start saves over the mark.
        is_unrecorded = self._saved is None or bool(self.resume.changes) or self.resume.is_open_fork
        return bool(self._names_to_keep) or (self._is_first and is_unrecorded)

    def _stop(self) -> None:
        self.save(ended=False)
        self.saver.wait()
        self._leave()

    def _leave(self) -> None:
        step, number = self.position.step, self.stops.signal
        assert number is not None
        self._has_ended = True
        self.journal.event("stop", step, reason=self.stops.reason, **self.journal.pace(step))
        self.close()
        say(
            f"{self.folder}: saved step {step} and stopped for {self.stops.reason}. The same command resumes."
        )
        # SIGTERM may be scancel's, and a job that has not got anywhere would be requeued for ever.
        is_out_of_time = number in (signal.SIGALRM, signal.SIGUSR1) and not self._is_first
        if self._options.requeue and is_out_of_time and self.group.is_rank_zero:
            slurm.requeue()
        with suppress(PeerLost):  # torchrun ends the others as soon as one has left
            self.group.share("the exit", None)
        raise Stopped(128 + number)

    def save(self, ended: bool) -> None:
        self.link.before_save()
        progress, best = self._progress(ended), self.link.best
        self.saver.save(
            lambda: Manifest(
                log=self.journal.mark(self.logbook.open_window()),
                progress=progress,
                kept=dict.fromkeys(sorted(self._names_to_keep), progress.step) | (best() if best else {}),
                identity=dict(self.resume.identity),
                hyperparameters=self.resume.hyperparameters.built,
                environment=self.journal.environment,
                inexact=self.journal.inexact,
                processes=self.group.size,
                is_scored_at_end=self.link.scores_at_end,
                needs_same_processes=self.needs_same_processes,
                seed_origin=self.seed.origin,
            ),
            sorted(self._names_to_keep),
            names_all_best=best is not None,
        )
        self._names_to_keep.clear()
        self._saved, self._saved_at, self._since_save = progress, time.monotonic(), 0.0

    def _progress(self, ended: bool) -> Progress:
        grouped_by = self.position.grouped_by
        fields: dict[str, Any] = vars(self.position) | {
            "grouped_by": list(grouped_by) if grouped_by else None
        }
        return Progress(
            **fields, epoch_begun=self.epoch_begun, ended=ended, ended_for_good=self.ended_for_good
        )


def _position(progress: Progress) -> Position:
    grouped_by = Limits(*progress.grouped_by) if progress.grouped_by else None
    return Position(
        progress.step, progress.epoch, progress.offset, progress.batch_index, progress.examples, grouped_by
    )
