"""`run.load`: puts kept weights into the tracked modules, and leaves all else as it is."""

from collections.abc import Callable
from typing import Any

from onward.checkpoint.codec.modules import ModuleState
from onward.checkpoint.reading import Checkpoint, readable
from onward.checkpoint.tracked import Tracked, restore_part
from onward.errors import OnwardError, suggestion
from onward.run.context import RunContext


def load_kept(context: RunContext, name: str) -> None:
    """One process may call this alone, so nothing here waits for the others."""
    tracked, checkpointer = context.tracked, context.checkpointer
    if not (restorers := _restorers(tracked)):
        raise OnwardError("run.load() has no module to fill. Give the model to Run(...) or run.track(...).")
    if copy := checkpointer.writer.keeper.unsaved(name):
        for owner in restorers.keys() & copy.objects.keys():
            state, tensors = copy.objects[owner].state, copy.objects[owner].tensors
            restorers[owner](state, tracked.decoder_of(tensors, copy.left_out[owner]))
        return
    checkpointer.writer.wait()
    # After an earlier loop, the names mean what they did then.
    then = checkpointer.restorer.manifest if context.state.is_past else None
    newest = None if then else next(readable(context.folder), None)
    kept = then.kept if then else newest.manifest.kept if newest else {}
    if name not in kept:
        hint = suggestion(str(name), kept) if kept else f"Call run.keep({name!r}) first."
        raise OnwardError(f"{context.folder} has kept no weights as {name!r}. {hint}")
    with Checkpoint(context.folder, kept[name]).as_kept(name) as checkpoint:
        for owner in (each for each in restorers if each in checkpoint.manifest.objects):
            checkpoint.verify(owner)  # first, so that damage leaves the weights as they are
        for owner in (each for each in restorers if each in checkpoint.manifest.objects):
            restore_part(checkpoint, owner, restorers[owner])


def _restorers(tracked: Tracked) -> dict[str, Callable[[Any, Any], None]]:
    """Leave each module in its mode, and frozen as it is."""
    parts = {name: tracked.parts[name] for name in tracked.holders_of_weights()}
    return {
        name: part.restore_weights if isinstance(part, ModuleState) else part.restore
        for name, part in parts.items()
        if isinstance(part, ModuleState) or tracked.kind(name) == "Parameter"
    }
