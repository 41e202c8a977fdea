"""Exports the mean of some of a run's checkpoints, one tensor at a time."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from onward.checkpoint.layout import require_run
from onward.checkpoint.reading import Checkpoint, pick, saved_steps
from onward.errors import OnwardError
from onward.inference.export import write_export
from onward.inference.from_run import FromRun
from onward.inference.opening import damage_explained
from onward.inference.weight_files import Weight
from onward.metrics.history import events_of, saves_in
from onward.storage.folder import Folder, open_folder
from onward.trainer.callbacks.best import BEST, ranked_name


def average_run(
    location: str, out: str, last: int | None = None, best: int | None = None, named: Sequence[str] = ()
) -> str:
    if sum(map(bool, (last, best, named))) != 1:
        raise OnwardError("Say which checkpoints to average, with one of --last, --best and --checkpoint.")
    folder = open_folder(location)
    require_run(folder)
    chosen = named or (_last(folder, last) if last else _best(folder, best or 1))
    with damage_explained(folder, cure=""), ExitStack() as held:
        picked = [pick(folder, which, "weights") for which in chosen]
        distinct = {(each.step, each.manifest.digest): each for each in picked}
        checkpoints = [held.enter_context(distinct[key]) for key in sorted(distinct)]
        steps = [checkpoint.step for checkpoint in checkpoints]
        newest = FromRun(checkpoints[-1], held)
        note = {key: value for key, value in newest.note.items() if key != "digest"}
        written = write_export(newest, out, _means(newest, checkpoints), note | {"averaged": steps})
    return f"Wrote the mean of steps {', '.join(map(str, steps))} of {folder} to {written}."


def _last(folder: Folder, count: int) -> list[str]:
    pick(folder, "last", "weights")  # which refuses a run that has gone wrong
    steps = saved_steps(folder)
    if len(recent := _recent(folder, steps)) < count:
        older = ", ".join(map(str, steps[-count : -len(recent)]))
        raise OnwardError(
            f"{folder} holds only {len(recent)} of the {count} recent checkpoints asked for. Average fewer, "
            f"or train with checkpoint.keep={count} (keep={count} in your own loop), and save often enough."
            + (f" To mix in an older one ({older}), name each with --checkpoint." if older else "")
        )
    return list(map(str, recent[-count:]))


def _recent(folder: Folder, steps: list[int]) -> list[int]:
    """The newest saves in a row. One with under half the steps of the next is too unlike it to average."""
    folder.fetch_logs()
    saves, named = saves_in(events_of(folder)), pick(folder, "last").manifest.kept.values()
    recent = steps[-1:]
    for step in reversed(steps[:-1]):
        is_past_a_gap = any(step < save < recent[0] for save in saves)
        is_copied = step in named and step not in saves  # by a fork, which knows no saves before its own
        if is_past_a_gap or is_copied or recent[0] > 2 * step:
            break
        recent.insert(0, step)
    return recent


def _best(folder: Folder, count: int) -> list[str]:
    kept = pick(folder, "last").manifest.kept
    names = [ranked_name(BEST, place) for place in range(1, min(count, len(kept)) + 1)]
    if len(steps := sorted({kept[name] for name in names if name in kept})) < count:
        raise OnwardError(
            f"{folder} keeps only {len(steps)} of the {count} best checkpoints asked for. Average fewer, or "
            f"train with eval.top={count}, and validate often enough."
        )
    return names


def _means(newest: FromRun, checkpoints: Sequence[Checkpoint]) -> dict[str, dict[str, Weight]]:
    sources = [newest.weight_files(checkpoint) for checkpoint in checkpoints]
    means: dict[str, dict[str, Weight]] = {file: {} for file in sources[-1]}
    for file, weights in sources[-1].items():
        for key, weight in weights.items():
            means[file][key] = weight
            if "float" not in weight.dtype and "complex" not in weight.dtype:  # a counter or an index
                continue
            for checkpoint, source in zip(checkpoints, sources, strict=True):
                if (other := source.get(file, {}).get(key)) is None or other.shape != weight.shape:
                    raise OnwardError(
                        f"{key} has the shape {weight.shape}, but not in {checkpoint}, so it has no mean. "
                        "Average fewer checkpoints."
                    )
            means[file][key] = weight._replace(read=partial(_mean, [source[file][key] for source in sources]))
    return means


def _mean(weights: Sequence[Weight]) -> Tensor:
    wide = torch.complex128 if "complex" in weights[-1].dtype else torch.float64
    total = weights[0].read().to(wide, copy=True)
    for weight in weights[1:]:
        total += weight.read().to(wide)
    return total.div_(len(weights))
