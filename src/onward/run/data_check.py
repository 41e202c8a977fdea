"""Holds an own loop's data to the contents that it had at the checkpoint."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from onward.checkpoint.discovery.found import FoundState
from onward.checkpoint.identity import CONTENTS_OF, DATA_CONTENTS, may_be_same_contents
from onward.checkpoint.restorer import Restorer
from onward.checkpoint.witness import describe_batch
from onward.data.contents import digest_of
from onward.data.loading import Loader, Request
from onward.data.own_generators import OwnGenerators
from onward.data.streams import is_stream
from onward.distributed.group import Group
from onward.seeds import Moment

Digest = Callable[[], str | None]
_PROBED_EXAMPLES, _MOST_VARIABLES = 4, 32


class DataCheck:
    """Digests the data at the first boundary and at each save, and so never once an epoch.

    Data that the loop is seen to change is stored as None from then on, and is not compared again.
    """

    def __init__(self, group: Group, restorer: Restorer, found: FoundState) -> None:
        self._group = group
        self._restorer = restorer
        self._found = found
        self._dataset: Any = None
        self._is_of_the_checkpoint = self._has_batches = False
        self._steady: dict[str, tuple[Digest, str]] = {}

    def follow(self, dataset: Any, is_of_the_checkpoint: bool) -> None:
        """Take the data of the loop or epoch that begins. A later epoch than the checkpoint's may differ."""
        self._dataset, self._is_of_the_checkpoint, self._has_batches = dataset, is_of_the_checkpoint, True

    def at_first_boundary(self, is_unseeded: bool) -> None:
        """Compare only now that all state is back, since the data may be a part of it."""
        manifest = self._restorer.manifest
        if manifest and not manifest.seed_origin:  # which began in format 1
            return
        stored, digests = manifest.identity if manifest else {}, dict(self._digests(is_unseeded))
        found = self._group.on_rank_zero("the data", lambda: {key: each() for key, each in digests.items()})
        required: dict[str, str | None] = {}
        for key, now in found.items():
            was, is_binding = stored.get(key, now), self._is_of_the_checkpoint or key != DATA_CONTENTS
            if now is not None or key in stored:
                required[key] = (
                    now if was is not None and (is_binding or may_be_same_contents(was, now)) else None
                )
        self._steady = {key: (digests[key], now) for key, now in required.items() if now and key in digests}
        self._restorer.require(required, compare=bool(required))

    def before_save(self) -> None:
        for key, (digest, first) in list(self._steady.items()) if self._group.is_rank_zero else ():
            if digest() != first:
                self._restorer.identity[key] = None
                del self._steady[key]

    def _digests(self, is_unseeded: bool) -> Iterator[tuple[str, Digest]]:
        if self._dataset is not None:
            yield DATA_CONTENTS, lambda: digest_of(self._dataset)
        nodes = self._found.variables()
        # An epoch over the user's own loader is too long to be a witness.
        for node in [each for each in nodes if isinstance(each.value, DataLoader)][:_MOST_VARIABLES]:
            if not self._has_batches:
                yield (
                    CONTENTS_OF + node.label,
                    partial(_digest_of_any if is_unseeded else digest_of, node.value.dataset),
                )
        # An unseeded split is made again, but not what the script has taken from it before `Run`.
        if is_unseeded and any(type(node.value) is Subset for node in nodes):
            arrays = [n for n in nodes if len(n.path) == 2 and isinstance(n.value, Tensor | np.ndarray)]
            for node in arrays[:_MOST_VARIABLES]:
                yield CONTENTS_OF + node.label, partial(_digest_while_unchanged, node)


def _digest_while_unchanged(node: Any) -> str | None:
    is_steady = node.value.ndim and not (node.has_changed() or node.is_displaced())
    return digest_of(node.value) if is_steady else None


def _digest_of_any(dataset: Any) -> str | None:
    """Read a few examples where the contents cannot be told otherwise. A worker does, to leave no trace."""
    if (digest := digest_of(dataset)) or is_stream(dataset) or hasattr(dataset, "fingerprint"):
        return digest
    with suppress(Exception):  # it may need other keys, or a worker's set-up
        examples = sorted({len(dataset) * place // _PROBED_EXAMPLES for place in range(_PROBED_EXAMPLES)})
        loader = Loader(dataset, list, 0, workers=1, generators=OwnGenerators([dataset], ()))
        (rows,) = loader.load([Request("probe", 0, Moment(0, 0), {0: examples})])
        norm, *sums = describe_batch(rows).numbers
        return " ".join([f"{len(dataset)}", *(f"{each / (norm or 1):.3f}" for each in sums)])
    return None
