"""Says in a few lines, however large the model, what a warm start took and what it did not."""

from collections.abc import Collection, Sequence

from onward.trainer.warm_start.names import summary
from onward.trainer.warm_start.selection import Selection


def describe_start(
    selections: Sequence[Selection],
    names: Collection[str],
    fresh: Collection[str],
    with_state: Collection[str],
) -> str:
    """`names` are all of the model's."""
    lines = []
    for selection in selections:
        contents, loaded = selection.contents, selection.taken.values()
        step = "" if contents.step is None else f", step {contents.step}"
        lines.append(f"Starting from {contents.label}{step}.")
        lines += _row("loaded", loaded, names)
        lines += _row("skipped", selection.skipped, selection.weights)
        lines += _row("unused", selection.unused, selection.weights)
        if hint := selection.hint(fresh):
            lines.append(f"  {hint}")
        if selection.source.state:
            count = sum(name in with_state for name in loaded)
            lines.append(f"  Going on from that step, with the optimizer's state for {count} parameters.")
    return "\n".join(lines + _row("fresh", fresh, names))


def _row(title: str, names: Collection[str], among: Collection[str]) -> list[str]:
    return [f"  {title:<8}{len(names):>5}  {summary(names, among)}"] if names else []
