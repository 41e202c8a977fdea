"""Tells the user what a run has read, how far it is, and where its time goes."""

from collections import Counter
from contextlib import ExitStack

from onward.metrics.progress import Progress, say
from onward.run.callback import LoopCallback
from onward.run.context import RunContext
from onward.trainer.train_state import TOKENS, TrainState


class ProgressCallback(LoopCallback):
    """Shows the step, the time left and the latest row of the log."""

    def __init__(self) -> None:
        self._held = ExitStack()

    def before_loop(self, context: RunContext) -> None:
        progress = Progress(context.state.position.step, context.log.run_file.length["steps"])
        self._progress = self._held.enter_context(progress)

    def on_boundary(self, context: RunContext, is_last: bool) -> None:
        if not context.state.is_before_first_step:
            self._progress.show(context.state.position.step, context.metrics.latest.get("train", {}))
        if is_last:
            self._held.close()

    def on_close(self, run: object) -> None:
        self._held.close()


class TimingCallback(LoopCallback):
    """Records at each save where the time of this start has gone, and how much it has got through."""

    def before_loop(self, context: RunContext) -> None:
        self._seen_before, self._seconds_before = _seen(context), context.account.seconds

    def on_save(self, context: RunContext) -> None:
        spent: dict[str, float] = {
            name: each - self._seconds_before[name] for name, each in context.account.seconds.items()
        }
        others = {name: spent[name] for name in ("validating", "sampling", "saving")}
        training = max(1e-9, spent["training"] + spent["waiting for data"])
        done = Counter(seen := _seen(context))
        done.subtract(self._seen_before)
        rates = {f"{name}_per_second": round(done[name] / training, 2) for name in seen}
        seconds = {name: round(value, 3) for name, value in ({"training": training} | others).items()}
        context.log.event("timing", context.state.position.step, **seen, **rates, seconds=seconds)


class FilesCallback(LoopCallback):
    """Writes the config and the task's assets. It comes last, so that a refused start leaves no folder."""

    def __init__(self, parts: TrainState, is_rank_zero: bool) -> None:
        self._files: dict[str, bytes] | None = parts.files() if is_rank_zero else None
        self._is_from_scratch = parts.is_new and not parts.start

    def on_boundary(self, context: RunContext, is_last: bool) -> None:
        if self._files is not None:
            context.log.write_files(self._files)
            self._files = None
            if self._is_from_scratch:
                say(f"{context.run.dir}: a new run, from the task's own first weights.")


def _seen(context: RunContext) -> dict[str, int]:
    state = context.tracked.state
    return {"examples": context.state.position.examples} | (
        {TOKENS: state[TOKENS]} if TOKENS in state else {}
    )
