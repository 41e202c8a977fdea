"""Stores the data that the top of an epoch has made, since it may have chosen that with the model.

A restart runs that code again, but with the checkpoint's weights.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from onward.checkpoint.codec.instances import Classes
from onward.checkpoint.codec.values import Decoder, Encoder
from onward.checkpoint.discovery.codec import MISFITS, FoundDecoder, FoundEncoder, TooLarge
from onward.checkpoint.discovery.graph import Graph
from onward.data.contents import digest_of

_MOST_BYTES, _MOST_ITEMS = 100 * 10**6, 20_000
_PLAIN_DATA = (Subset, TensorDataset, ConcatDataset, Tensor, np.ndarray, list)


class EpochsData:
    """Holds the parts of the present epoch's data that did not exist when the loop began."""

    def __init__(self, graph: Graph, classes: Classes, notes: list[str]) -> None:
        self._graph = graph
        self._classes = classes
        self._notes = notes
        self._parts: dict[str, Any] = {}

    def hold(self, parts: Mapping[str, Any]) -> None:
        known = self._graph.nodes
        self._parts = {name: p for name, p in parts.items() if type(p) in _PLAIN_DATA and id(p) not in known}

    def encode(self, target: Encoder) -> dict[str, Any]:
        encoder = FoundEncoder(target, self._graph, self._classes, [])
        encoder.prefix, encoder.most_bytes, encoder.most_items = "epoch data/", _MOST_BYTES, _MOST_ITEMS
        with suppress(TooLarge), encoder.undone_on(TooLarge):
            return {name: encoder.encode(part, (name,)) for name, part in self._parts.items()}
        self._parts = {}
        return {}

    def restore(self, parts: dict[str, Any], stored: Any, source: Decoder) -> None:
        """Put what the interrupted epoch began with into `parts`. A data set is filled in place."""
        decoder = FoundDecoder(source, self._graph, self._classes, stored.get("epoch_data"))
        for name, node in stored.get("epoch_data", {}).items():
            now = digest_of(live := parts.get(name))
            with suppress(*MISFITS):
                if type(live) in _PLAIN_DATA and type(first := decoder.decode(node, live)) is type(live):
                    parts[name] = first
            if digest_of(parts.get(name)) != now:
                self._notes.append(
                    f"The top of this epoch now makes other {name}. It goes on from its stored value."
                )
