"""Callbacks: the one way to hang code on the loop, for users and for Onward itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from onward.errors import OnwardError

if TYPE_CHECKING:
    from onward.distributed.slices import Sliced, Step
    from onward.metrics.trackers.sidecars import Ending
    from onward.run.context import RunContext
    from onward.run.run import Run


class Callback:
    """Runs your code at fixed places in the loop. Override any of the four methods.

    Give one to `Run` under any keyword, or return some from `Task.callbacks`. Attributes that change are
    saved and restored. Define `state_dict` and `load_state_dict` to choose the state yourself.
    """

    def on_start(self, run: Run) -> None:
        """Prepare for the loop, at each start. On a resume, any effect on tracked state is undone."""

    def on_step_end(self, run: Run) -> None:
        """Act on a finished step, before it is saved. This is seeded, and `run.step` counts the step."""

    def on_log(self, run: Run, split: str, values: Mapping[str, Any]) -> None:
        """Receive a row of the log, in every process."""

    def on_close(self, run: Run) -> None:
        """Clean up, however the loop has ended."""


class LoopCallback(Callback):
    """Adds the hooks that only Onward's own callbacks use."""

    def on_open(self, context: RunContext) -> None:
        """Act once the state has been restored, before `Run(...)` returns."""

    def before_loop(self, context: RunContext) -> None:
        """Act as the loop begins, before `on_start`."""

    def on_boundary(self, context: RunContext, is_last: bool) -> None:
        """Work between two steps, after any restore and before any save. A resume passes it again."""

    def on_save(self, context: RunContext) -> None:
        """Act just before the state is copied."""

    def after_save(self, context: RunContext) -> None:
        """Act once the state has been copied."""

    def after_boundary(self, context: RunContext) -> None:
        """Act once any save has begun, and a step is about to."""

    def on_batch(self, context: RunContext, data: Sliced) -> None:
        """See a step's data, before the step."""

    def on_gradients(self, context: RunContext, step: Step) -> None:
        """See the trainer's gradients, when they are summed and not yet clipped."""

    def on_values(self, split: str, place: tuple[int, int], values: Mapping[str, Any]) -> None:
        """See what is logged inside a step, by pass and slice."""

    def after_step(self, context: RunContext) -> None:
        """See the state once `on_step_end` has run. Not every process may get here, so do not sync."""

    def before_stop(self, context: RunContext) -> None:
        """Act once the run has saved for a stop, and is about to leave."""

    def after_loop(self, context: RunContext) -> None:
        """Act when the outermost loop is over, however it has ended."""

    def after_close(self, ending: Ending | None) -> None:
        """Act once the logs are complete. `ending` is None where the user wants to leave at once."""


class Callbacks:
    """Calls a hook of each callback in turn, skipping those that do not override it."""

    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self._methods: dict[str, list[Callable[..., None]]] = {}
        self._of_users: set[str] = set()
        self._needs_closing = self._is_in_on_log = False
        for callback in callbacks:
            if not isinstance(callback, LoopCallback):
                _check(callback)
            for hook in _HOOKS if isinstance(callback, LoopCallback) else _PUBLIC_HOOKS:
                if getattr(method := getattr(callback, hook), "__func__", None) is not getattr(
                    LoopCallback, hook
                ):
                    self._methods.setdefault(hook, []).append(method)
                    self._of_users |= set() if isinstance(callback, LoopCallback) else {hook}

    def call(self, hook: str, *arguments: Any) -> None:
        for method in self._methods.get(hook, ()):
            method(*arguments)

    def start(self, run: Run) -> None:
        self._needs_closing = True
        self.call("on_start", run)

    def hand_over_row(self, run: Run, split: str, values: Mapping[str, Any]) -> None:
        """Call `on_log`, unless it has logged this row itself."""
        if not self._is_in_on_log:
            self._is_in_on_log = True
            try:
                self.call("on_log", run, split, values)
            finally:
                self._is_in_on_log = False

    def close(self, run: Run) -> None:
        """Call `on_close` once, if `on_start` was called."""
        if self._needs_closing:
            self._needs_closing = False
            self.call("on_close", run)

    def runs_users_code(self, hook: str) -> bool:
        return hook in self._of_users


def _check(callback: Callback) -> None:
    kind = type(callback)
    if unknown := [name for name in dir(kind) if name.startswith("on_") and name not in _PUBLIC_HOOKS]:
        raise OnwardError(
            f"{kind.__name__}.{unknown[0]} would never be called. A callback's methods are "
            f"{', '.join(_PUBLIC_HOOKS)}. Use one of those, or give it a name that does not begin with on_."
        )
    if hasattr(kind, "state_dict") != hasattr(kind, "load_state_dict"):
        raise OnwardError(f"{kind.__name__} must have both state_dict() and load_state_dict(), or neither.")


_PUBLIC_HOOKS = [name for name in vars(Callback) if not name.startswith("_")]
_HOOKS = [name for name in dir(LoopCallback) if not name.startswith("_")]
