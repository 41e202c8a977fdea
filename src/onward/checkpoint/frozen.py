"""Decides which frozen weights a checkpoint can leave out."""

from collections.abc import Collection, Iterator
from typing import Any, Literal

from torch import Tensor
from torch.nn.parameter import is_lazy

from onward.checkpoint.codec.values import memory_key
from onward.checkpoint.division import Key
from onward.checkpoint.manifest import Manifest, TensorEntry
from onward.checkpoint.tensor_files import describe
from onward.checkpoint.tracked import Captured, Tracked
from onward.checkpoint.witness import sampled_digest
from onward.distributed.sharded.shards import is_sharded

LeavingOut = bool | Literal["after_first"]


class Frozen:
    """Leaves out nothing."""

    holder: int | None = None
    """The step whose checkpoint has what later ones leave out."""

    def __init__(self, tracked: Tracked) -> None:
        self._tracked = tracked

    def resume(self, manifest: Manifest) -> None:
        """Take over from the run's newest checkpoint. Those that are kept may still need its holder."""
        self.holder = manifest.frozen_in

    def is_left_out_of(self, step: int) -> bool:
        """Tell whether the checkpoint of this step, which is about to be saved, may leave anything out."""
        return True

    def left_out(self, owner: str, captured: Captured) -> dict[str, TensorEntry]:
        return {}

    def _parameters(self) -> Iterator[Tensor]:
        every = (each for module in self._tracked.modules.values() for each in module.parameters())
        return (each for each in every if not (each.requires_grad or is_sharded(each) or is_lazy(each)))


class Rebuilt(Frozen):
    """Leaves out what is frozen from the start, which the user's code will build again."""

    def __init__(self, tracked: Tracked, never_left_out: Collection[Tensor]) -> None:
        super().__init__(tracked)
        self._built = {memory_key(p): describe(p) for p in self._parameters() if p not in never_left_out}

    def left_out(self, owner: str, captured: Captured) -> dict[str, TensorEntry]:
        built = ((name, t, self._built.get(memory_key(t))) for name, t in captured.tensors.items())
        return {name: entry for name, tensor, entry in built if entry and describe(tensor) == entry}


class StoredOnce(Frozen):
    """Leaves out what the first checkpoint with frozen weights holds."""

    def __init__(self, tracked: Tracked) -> None:
        super().__init__(tracked)
        self._held: dict[Key, str] = {}
        self._known: dict[Key, tuple[Any, TensorEntry]] = {}

    def resume(self, manifest: Manifest) -> None:
        super().resume(manifest)
        self._held = {
            (owner, name): entry.checksum
            for owner, stored in manifest.objects.items()
            for name, entry in stored.tensors.items()
            if self.holder is not None and (entry.is_left_out or manifest.step == self.holder)
        }

    def is_left_out_of(self, step: int) -> bool:
        if self.holder is None and next(self._parameters(), None) is not None:
            self.holder = step
        if self.holder == step:
            entries = (
                (name, self._entries(name, self._tracked.capture(name))) for name in self._tracked.modules
            )
            self._held = {(owner, name): e.checksum for owner, each in entries for name, e in each.items()}
        return self.holder != step

    def left_out(self, owner: str, captured: Captured) -> dict[str, TensorEntry]:
        entries = self._entries(owner, captured).items()
        return {name: entry for name, entry in entries if self._held.get((owner, name)) == entry.checksum}

    def _entries(self, owner: str, captured: Captured) -> dict[str, TensorEntry]:
        frozen, tensors = set(map(memory_key, self._parameters())), captured.tensors.items()
        return {name: self._describe((owner, name), t) for name, t in tensors if memory_key(t) in frozen}

    def _describe(self, key: Key, tensor: Tensor) -> TensorEntry:
        """Read a base model whole only once. The sample is for `.data`, which gets round the version."""
        mark = memory_key(tensor), tensor._version, sampled_digest([tensor])
        if key not in self._known or self._known[key][0] != mark:
            self._known[key] = mark, describe(tensor)
        return self._known[key][1]


def frozen_for(tracked: Tracked, leaving_out: LeavingOut, never_left_out: Collection[Tensor]) -> Frozen:
    if leaving_out == "after_first":
        return StoredOnce(tracked)
    return Rebuilt(tracked, never_left_out) if leaving_out else Frozen(tracked)
