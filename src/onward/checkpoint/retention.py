"""What a manifest takes over from the one before: the names held so far, and the run's health."""

from collections.abc import Mapping

from onward.checkpoint.health import Finding, judge, tracked_name
from onward.checkpoint.manifest import KeptWeights, Manifest
from onward.checkpoint.staging import Snapshot


def set_kept_weights_apart(manifest: Manifest, snapshot: Snapshot) -> None:
    """They were written like any other object."""
    for names, owners in snapshot.kept:
        objects = {owner: manifest.objects.pop(key) for key, owner in owners.items()}
        manifest.kept_weights.append(KeptWeights(names=names, objects=objects))


def note_health(
    manifest: Manifest, last: Manifest | None, snapshot: Snapshot, found: list[Finding], optimizers: list[str]
) -> list[str]:
    """Return the names that were asked for in vain: unhealthy weights take none."""
    # A run over the user's own loader first saves after an epoch.
    is_start = last is None and not (manifest.step and not manifest.progress.examples)
    faults, manifest.nonfinite_by_design = judge(found, last, is_start)
    poisoned = {fault.owner for fault in faults if fault.is_poison}
    for owner, name in sorted({(f.owner, f.name) for f in faults if f.owner == tracked_name(f.owner)}):
        manifest.unhealthy.setdefault(owner, []).append(name)
    manifest.poisoned = sorted(poisoned & manifest.unhealthy.keys())
    if manifest.unhealthy and last:
        is_worse = not last.unhealthy or (manifest.poisoned and not last.poisoned)
        manifest.last_finite_step = last.step if is_worse else last.last_finite_step
    is_unfit = {
        name: bool(manifest.poisoned) for name, step in manifest.kept.items() if step == manifest.step
    }
    for names, owners in snapshot.kept:
        as_saved = {*manifest.poisoned} - {*optimizers, *owners.values()}
        is_unfit |= dict.fromkeys(names, bool(as_saved or poisoned & owners.keys()))
    return [name for name in is_unfit if is_unfit[name]]


def names_after(held: Mapping[str, int], given: Mapping[str, int], replaces_best: bool) -> dict[str, int]:
    """Apply the retention rule: a name stays with its step until it is given again.

    With `replaces_best`, the "best" names are a ranking, and `given` has the whole of it.
    """
    staying = {name: step for name, step in held.items() if not (replaces_best and name.startswith("best"))}
    return dict(sorted({**staying, **given}.items()))


def carry_names(manifest: Manifest, last: Manifest | None, refused: list[str], replaces_best: bool) -> None:
    """Add the names held so far. A ranking with a refused name is dropped whole."""
    given = {
        name: step
        for name, step in manifest.kept.items()
        if name not in refused and not (replaces_best and refused and name.startswith("best"))
    }
    manifest.kept = names_after(last.kept if last else {}, given, replaces_best and not refused)
    if last:
        has_ended = last.progress.loop_ends != manifest.progress.loop_ends
        manifest.kept_earlier = sorted({*last.kept_earlier, *(last.kept.values() if has_ended else ())})
    for kept in manifest.kept_weights:
        kept.names = [name for name in kept.names if name in given]
    if last and last.step == manifest.step:
        names = [name for name, step in manifest.kept.items() if step == last.step and name not in given]
        _carry_weights(manifest, last, names)
    manifest.kept_weights = [kept for kept in manifest.kept_weights if kept.names]
    manifest.drop_unused_files()


def _carry_weights(manifest: Manifest, last: Manifest, names: list[str]) -> None:
    """A step is saved again, and these names must go on holding the weights that they were given."""
    manifest.files = last.files | manifest.files
    by_files: dict[str, KeptWeights] = {}
    for name in names:
        apart = next((kept.objects for kept in last.kept_weights if name in kept.names), {})
        changed = {
            owner: stored
            for owner, stored in (last.objects | apart).items()
            if stored.kind in ("module", "Parameter", "Tensor") or owner in apart
            if owner in manifest.objects and stored.digest != manifest.objects[owner].digest
        }
        if changed:
            key = " ".join(stored.digest for stored in changed.values())
            by_files.setdefault(key, KeptWeights(names=[], objects=changed)).names.append(name)
    manifest.kept_weights += by_files.values()
