"""What passes from an encoder to its decoder, and from one decoding step to the next."""

from typing import NamedTuple

from torch import Tensor


class Memory(NamedTuple):
    outputs: Tensor
    is_real: Tensor
    """False at the padding."""
    finals: list[tuple[Tensor, Tensor]]
    """Each LSTM layer's last output and cell. A Transformer has none."""


class State(NamedTuple):
    """A sentence's hypotheses are consecutive rows. What they all attend to is kept once."""

    by_sentence: list[Tensor]
    by_hypothesis: list[Tensor]

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> "State":
        """None keeps all sentences."""
        return State(
            self.by_sentence if sentences is None else [part[sentences] for part in self.by_sentence],
            [part.index_select(0, hypotheses) for part in self.by_hypothesis],
        )
