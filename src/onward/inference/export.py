"""Writes an export: one checkpoint's weights, or the mean of several, with what is needed to load them."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor

from onward.checkpoint.layout import ASSETS, EXPORT_NOTE, LORA, contents, is_run, require_run
from onward.checkpoint.manifest import DTYPES, checksum
from onward.checkpoint.reading import Checkpoint, pick, saved_steps
from onward.checkpoint.tensor_files import header_for, raw_bytes
from onward.errors import OnwardError
from onward.inference.lora import ADAPTER, IN_AN_ADAPTER, adapter_keys, digest_of_base, merged
from onward.inference.opening import FromRun, damage_explained, opened, read_note
from onward.inference.outputs import checksum_of, real_location, require_apart_from_runs, stored_checksum
from onward.inference.staging import staged, writing
from onward.inference.trained import SETTINGS, WEIGHTS, Trained, Weight, files_under
from onward.metrics.history import events_of, saves_in
from onward.storage.folder import Folder, open_folder
from onward.trainer.callbacks.best import BEST, ranked_name
from onward.trainer.config.trees import to_yaml
from onward.trainer.patterns import matching


def export_run(
    location: str, out: str, which: str | None, only: Sequence[str] = (), merge: bool = False
) -> str:
    """Export one checkpoint, or the tensors of it that `only` matches. Return a message for the user."""
    with opened(location, which) as trained:
        if merge and (only or not trained.lora):
            why = "--only is given" if only else f"{trained.folder} has no LoRA adapter"
            raise OnwardError(f"--merge has no effect: {why}. Leave it out.")
        files, note, part = trained.weight_files(), trained.note, ""
        if only:
            whole = files[WEIGHTS]
            chosen = matching("--only", only, whole)
            files = {WEIGHTS: {key: weight for key, weight in whole.items() if key in chosen}}
            note, part = note | {"only": list(only)}, f"{len(chosen)} of the {len(whole)} tensors of "
        written = _write_export(trained, out, files, note, merge)
        return f"Wrote {part}step {note['step']} of {trained.folder} to {written}."


def _write_export(
    trained: Trained,
    out: str,
    files: Mapping[str, Mapping[str, Weight]],
    note: dict[str, Any],
    merge: bool = False,
) -> str:
    """Write an export's files, and return where the main weights now are."""
    target = open_folder(out)
    require_apart_from_runs(out)
    assets, config, lora = trained.assets(), trained.config(), trained.lora
    note = {key: value for key, value in note.items() if key != "base"}
    if lora and real_location(out) == real_location(str(lora.get("base_model_name_or_path"))):
        raise OnwardError(f"--out is {out}, the base model that this adapter needs. Choose another folder.")
    if note.get("only"):  # a warm start reads them, but from_pretrained would make up what the part lacks
        assets = {f"{ASSETS}/{name.removeprefix(f'{ASSETS}/')}": path for name, path in assets.items()}
    elif lora and merge:
        files = {WEIGHTS: merged(files[WEIGHTS], lora)}
        del assets[LORA]
        config = config and config | {"task": {k: v for k, v in config["task"].items() if k != "lora"}}
    elif lora:
        names = adapter_keys(whole := files[WEIGHTS], lora)
        files = {ADAPTER: {name: whole[key] for key, name in names.items()}}
        note["base"] = digest_of_base(whole, names)
        assets = {IN_AN_ADAPTER.get(name, name): path for name, path in assets.items()}
    assets = {name: path for name, path in assets.items() if name not in (EXPORT_NOTE, SETTINGS, *files)}
    others = {name: trained.folder.read(path) for name, path in assets.items()}
    if config is not None:
        others[SETTINGS] = to_yaml(config).encode()
    checksums = {name: checksum(content) for name, content in others.items()}

    with writing(out), ExitStack() as pending:
        earlier = _earlier_files(target, trained)
        _require_free(target, {*files, *others}, earlier)
        # The weights come first, since reading them may show damage, and are renamed into place last.
        for name, weights in files.items():
            _write_weights(file := pending.enter_context(staged(target, name)), weights)
            checksums[name] = checksum_of(file)
        for name in earlier:  # so that a kill leaves no old weights beside a new description
            target.remove(name)
        note = note | {"weights": list(files), "assets": list(assets), "checksums": checksums}
        target.write(EXPORT_NOTE, [json.dumps(note, indent=2).encode(), b"\n"])
        for name, content in others.items():
            target.write(name, [content])
    return target.where(ADAPTER if ADAPTER in files else WEIGHTS)


def _earlier_files(target: Folder, trained: Trained) -> list[str]:
    """List the files of an earlier export that are still as it wrote them. Only these may be replaced."""
    note = read_note(target)
    if is_run(target) or (note is None and (target.size("") is not None or contents(target))):
        raise OnwardError(
            f"{target} is in use, and not by an earlier export. Give --out a new or empty folder."
        )
    if target.key == trained.folder.key:
        raise OnwardError(f"--out is {target}, the export that is being read. Choose another folder.")
    if note is None:
        return []
    listed = {WEIGHTS, SETTINGS, *note.get("weights", ()), *note.get("assets", ())} - {EXPORT_NOTE}
    found = [name for name in files_under(target) if name in listed and not _is_linked(target, name)]
    if not isinstance(checksums := note.get("checksums"), dict):  # the first release wrote none
        return found
    return [name for name in found if checksums.get(name) == stored_checksum(target, name)]


def _require_free(target: Folder, names: Collection[str], earlier: Collection[str]) -> None:
    for name in sorted(names):
        directory, _, file = name.rpartition("/")
        if _is_linked(target, name) or (file in target.names(directory) and name not in earlier):
            raise OnwardError(
                f"{target.where(name)} would be replaced, and is not as an earlier export wrote it. Nothing "
                "was written. Move it away, or give --out a new folder."
            )


def _is_linked(target: Folder, name: str) -> bool:
    return target.is_local and real_location(target.root / name) != os.path.join(target.key, name)


def _write_weights(file: IO[bytes], weights: Mapping[str, Weight]) -> None:
    """Write a safetensors file, with one tensor in memory at a time."""
    # Wider types come first, so that every tensor is aligned.
    in_order = sorted(weights.items(), key=lambda item: -DTYPES[item[1].dtype][1])
    file.write(header_for({key: (weight.dtype, weight.shape) for key, weight in in_order}))
    for _, weight in in_order:
        file.write(raw_bytes(weight.value()))


def average_run(
    location: str, out: str, last: int | None = None, best: int | None = None, named: Sequence[str] = ()
) -> str:
    """Export the mean of some checkpoints, one tensor at a time. Return a message for the user."""
    if sum(map(bool, (last, best, named))) != 1:
        raise OnwardError("Say which checkpoints to average, with one of --last, --best and --checkpoint.")
    folder = open_folder(location)
    require_run(folder)
    chosen = named or (_last_steps(folder, last) if last else _best_names(folder, best or 1))
    with damage_explained(folder, cure=""), ExitStack() as held:
        picked = [pick(folder, which, "weights") for which in chosen]
        distinct = {(each.step, each.manifest.digest): each for each in picked}
        checkpoints = [held.enter_context(distinct[key]) for key in sorted(distinct)]
        steps = [checkpoint.step for checkpoint in checkpoints]
        newest = FromRun(checkpoints[-1], held)
        note = {key: value for key, value in newest.note.items() if key != "digest"}
        written = _write_export(newest, out, _means(newest, checkpoints), note | {"averaged": steps})
    return f"Wrote the mean of steps {', '.join(map(str, steps))} of {folder} to {written}."


def _last_steps(folder: Folder, count: int) -> list[str]:
    pick(folder, "last", "weights")  # which refuses a run that has gone wrong
    steps = saved_steps(folder)
    if len(recent := _recent_steps(folder, steps)) < count:
        older = ", ".join(map(str, steps[-count : -len(recent)]))
        raise OnwardError(
            f"{folder} holds only {len(recent)} of the {count} recent checkpoints asked for. Average fewer, "
            f"or train with checkpoint.keep={count} (keep={count} in your own loop), and save often enough."
            + (f" To mix in an older one ({older}), name each with --checkpoint." if older else "")
        )
    return list(map(str, recent[-count:]))


def _recent_steps(folder: Folder, steps: list[int]) -> list[int]:
    """Return the newest consecutive saves.

    One with under half the steps of the next is too unlike it to average.
    """
    folder.fetch_logs()
    newest = pick(folder, "last").manifest
    saves, named = saves_in(events_of(folder)), newest.needed_steps
    recent = steps[-1:]
    for step in reversed(steps[:-1]):
        is_past_a_gap = any(step < save < recent[0] for save in saves)
        is_copied = step in named and step not in saves  # by a fork, which knows no saves before its own
        if is_past_a_gap or is_copied or step in newest.progress.loop_ends or recent[0] > 2 * step:
            break
        recent.insert(0, step)
    return recent


def _best_names(folder: Folder, count: int) -> list[str]:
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
