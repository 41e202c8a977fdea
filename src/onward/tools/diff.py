"""Compares two runs: their settings, their logs, and the state in their newest checkpoints."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from io import BytesIO
from itertools import islice, zip_longest
from typing import Any

from onward.checkpoint.identity import table
from onward.checkpoint.layout import require_run
from onward.checkpoint.manifest import FOUND, Manifest, ObjectEntry, state_digest
from onward.checkpoint.reading import pick
from onward.metrics.jsonl import METRICS
from onward.storage.folder import Folder, open_folder

_SHOWN = 8


@dataclass
class Comparison:
    """The differences between two runs, or a summary if there are none."""

    findings: list[str] = field(default_factory=list)
    summary: str = ""

    @property
    def is_same(self) -> bool:
        return not self.findings

    def __str__(self) -> str:
        return "\n\n".join(self.findings) or self.summary


def compare_runs(location_a: str, location_b: str) -> Comparison:
    folders = open_folder(location_a), open_folder(location_b)
    for folder in folders:
        require_run(folder)
        folder.fetch_logs()
    checkpoints = [pick(folder, "last") for folder in folders]
    for checkpoint in checkpoints:
        checkpoint.verify()  # after which the manifests' checksums can stand for the tensors
    a, b = (checkpoint.manifest for checkpoint in checkpoints)
    findings = [*_settings(a, b, folders), *_metrics(*folders), *_state(a, b)]
    summary = (
        f"The runs are the same at step {a.step}: settings, {METRICS} and all state (digest {a.digest})."
    )
    return Comparison(findings, summary)


def differing_parts(name: str, a: ObjectEntry | None, b: ObjectEntry | None) -> list[str]:
    if a is None or b is None:
        return [f"{name} (tracked in one run only)"]
    if a.digest == b.digest:
        return []
    first, second = dict(_leaves(a.state, a, name)), dict(_leaves(b.state, b, name))
    return [path for path in first | second if first.get(path) != second.get(path)] or [name]


def _settings(a: Manifest, b: Manifest, folders: tuple[Folder, Folder]) -> Iterator[str]:
    first, second = a.hyperparameters | a.identity, b.hyperparameters | b.identity
    pairs = {key: (first.get(key), second.get(key)) for key in first | second}
    if changes := {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}:
        yield f"Settings differ:\n{table(changes, ('setting', str(folders[0]), str(folders[1])))}"


def _metrics(a: Folder, b: Folder) -> Iterator[str]:
    paths = [folder.local / METRICS for folder in (a, b)]
    logs = [open(path, "rb") if path.is_file() else BytesIO() for path in paths]  # noqa: SIM115
    with logs[0], logs[1]:
        for number, lines in enumerate(zip_longest(*logs, fillvalue=b"(the log has ended)"), start=1):
            if lines[0] != lines[1]:
                first, second = (line.decode(errors="replace").strip()[:400] for line in lines)
                yield f"{METRICS} first differs at line {number}:\n  {a}: {first}\n  {b}: {second}"
                return


def _state(a: Manifest, b: Manifest) -> Iterator[str]:
    if a.step != b.step:
        yield f"The runs stand at different steps, {a.step} and {b.step}, so their state is not compared."
        return
    if a.kept != b.kept:
        yield f"The kept checkpoints differ: {a.kept} and {b.kept}."
    for name in a.objects | b.objects:
        entries = a.objects.get(name), b.objects.get(name)
        if parts := _differing_found(a, b) if name == FOUND else differing_parts(name, *entries):
            shown = "".join(f"\n  {part}" for part in islice(parts, _SHOWN))
            more = f"\n  and {len(parts) - _SHOWN} more" if len(parts) > _SHOWN else ""
            yield f"`{name}` differs at step {a.step}:{shown}{more}"


def _differing_found(a: Manifest, b: Manifest) -> list[str]:
    """Compare the found state that holds tensors. Plain numbers and arrays are often timings."""
    first, second = (
        {
            piece["label"]: state_digest(piece["value"], each.objects[FOUND].tensors)
            for piece in each.found_pieces
            if '"$tensor"' in (text := json.dumps(piece.get("value"))) and '"$array"' not in text
            if piece["kind"] in ("slot", "contents")
        }
        for each in (a, b)
    )
    return [label for label, digest in first.items() if second.get(label, digest) != digest]


def _leaves(node: Any, stored: ObjectEntry, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, dict) and "$tensor" in node:
        entry = stored.tensors[node["$tensor"]["name"]]
        yield path, (entry.dtype, entry.shape, entry.checksum)
    elif isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            is_plumbing = str(key).startswith("$") or (key == "weights" and stored.kind == "module")
            yield from _leaves(child, stored, path if is_plumbing else f"{path}.{key}")
    else:
        yield path, repr(node)
