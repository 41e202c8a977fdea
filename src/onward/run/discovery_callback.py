"""Starts the search for state as the loop begins, and tells the user what it finds."""

from collections.abc import Callable

from onward.checkpoint.manifest import FOUND
from onward.metrics.progress import printable, say
from onward.run.callback import LoopCallback
from onward.run.context import RunContext
from onward.run.state import Phase

_SHOWN = 10
# For the latest loop that was cut short, by its folder. A notebook runs it again on the objects that it left.
_undoings: dict[str, Callable[[], None]] = {}


class DiscoveryCallback(LoopCallback):
    """Names each piece of found state once, and what cannot be stored as soon as that is seen."""

    def __init__(self) -> None:
        self._named: set[str] = set()
        self._lost: set[str] = set()

    def before_loop(self, context: RunContext) -> None:
        if undo := _undoings.get(context.folder.key):
            undo()
        _undoings.clear()
        self._lost.clear()
        if (manifest := context.checkpointer.restorer.manifest) and FOUND in manifest.objects:
            self._named = set(manifest.found_sizes)

    def after_boundary(self, context: RunContext) -> None:
        found = context.tracked.found
        while found.first_values.notes:
            say(printable(found.first_values.notes.pop(0)))
        if len(found.lost) > len(self._lost):
            for lost in (
                each for each in found.lost.values() if each.is_sure and each.name not in self._lost
            ):
                say(printable(f"Not saved: {lost}. {lost.cure}".strip()))
            self._lost = set(found.lost)

    def after_save(self, context: RunContext) -> None:
        if names := [name for name in context.tracked.found.stored_names if name not in self._named]:
            self._named.update(names)
            more = f" and {len(names) - _SHOWN} more" * (len(names) > _SHOWN)
            say(
                printable(
                    f"{context.folder}: also saving what the loop changes: {', '.join(names[:_SHOWN])}{more}."
                )
            )
        self.after_boundary(context)

    def after_loop(self, context: RunContext) -> None:
        if context.state.phase is not Phase.ENDED:
            _undoings[context.folder.key] = context.tracked.found.undoing()
