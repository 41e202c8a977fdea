"""Layers that the recipes' own models share."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

Lengths = NDArray[np.int64]
"""Those of a batch's sequences. The trainer leaves an array on the host, where packing needs it."""

_STEPS = 2**16
_SHORT = 256  # positions. Up to here, torch's fused attention is slower on a CPU than its parts.


class Dropout(nn.Dropout):
    """On a CPU, torch draws a number for each element, which takes a sixth of a small model's step.

    This cuts each draw into four, so the rate is rounded to a 65,536th.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and input.is_cpu and 0 < self.p < 1) or torch.compiler.is_compiling():
            return super().forward(input)
        dropped = min(round(self.p * _STEPS), _STEPS - 1)
        draws = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        is_kept = draws.view(torch.int16)[: input.numel()].view(input.shape) >= dropped - _STEPS // 2
        return input * is_kept.to(input.dtype) * (_STEPS / (_STEPS - dropped))


def use_fast_dropout(model: nn.Module) -> None:
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is nn.Dropout:
                module.add_module(name, Dropout(child.p))


class Lstm(nn.LSTM):
    """Computes in its weights' type where autocast would give it one that has no kernel."""

    def forward(self, input: PackedSequence) -> Any:  # type: ignore[override]
        if not _must_leave_autocast(input):
            return super().forward(input)
        with torch.autocast(input.data.device.type, enabled=False):
            return super().forward(input._replace(data=input.data.to(self.all_weights[0][0].dtype)))


def _must_leave_autocast(packed: PackedSequence) -> bool:
    if not (packed.data.is_cpu and torch.is_autocast_enabled("cpu")):
        return False
    is_bf16 = torch.get_autocast_dtype("cpu") is torch.bfloat16
    # Sequences of one length go to oneDNN, which fails where the processor lacks the type.
    if not torch.backends.mkldnn.is_available() or packed.batch_sizes[0] != packed.batch_sizes[-1]:
        return False
    mkldnn = torch.ops.mkldnn
    return not (mkldnn._is_mkldnn_bf16_supported() if is_bf16 else mkldnn._is_mkldnn_fp16_supported())


def sent(values: Tensor, device: torch.device) -> Tensor:
    """Copy from the CPU. A plain copy to a GPU would make the host wait for all the work queued there."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)


def pack(padded: Tensor, is_real: Tensor, lengths: Lengths | None) -> PackedSequence:
    """Pack [examples, positions, width] as torch does. Given `lengths`, the host does not wait for a GPU."""
    known = is_real.sum(1).cpu() if lengths is None else torch.from_numpy(lengths)
    descending, order = known.sort(descending=True)
    order = sent(order, padded.device)
    packed = pack_padded_sequence(padded.index_select(0, order), descending, batch_first=True)
    return PackedSequence(packed.data, packed.batch_sizes, order)


def unpack(packed: PackedSequence, batch_first: bool, length: int | None = None) -> Tensor:
    """Undo `pack`. torch would also put the lengths back in order, for which it reads from the GPU."""
    assert packed.unsorted_indices is not None
    in_order = PackedSequence(packed.data, packed.batch_sizes)
    padded = pad_packed_sequence(in_order, batch_first, total_length=length)[0]
    return padded.index_select(0 if batch_first else 1, packed.unsorted_indices)


def sinusoids(start: int, count: int, like: Tensor) -> Tensor:
    """The encodings of `count` positions, as wide as `like`: sines at even places, cosines at odd ones."""
    width, dtype = like.shape[-1], torch.promote_types(like.dtype, torch.float32)
    rates = torch.exp(
        torch.arange(0, width, 2, device=like.device, dtype=dtype) * (-math.log(10_000) / width)
    )
    angles = torch.arange(start, start + count, device=like.device, dtype=dtype)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width]


class Sizes(NamedTuple):
    """The sizes and options that the layers of a Transformer share."""

    width: int
    heads: int
    feed_forward: int
    dropout: float
    norm_first: bool = False


class Residual(nn.Module):
    """What surrounds a sublayer: `leave(x, sublayer(enter(x)))`."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(sizes.width), Dropout(sizes.dropout)
        self._norm_first = sizes.norm_first

    def enter(self, x: Tensor) -> Tensor:
        return self.norm(x) if self._norm_first else x

    def leave(self, x: Tensor, change: Tensor) -> Tensor:
        total: Tensor = x + self.dropout(change)
        return total if self._norm_first else self.norm(total)


class SelfAttention(Residual):
    """The multi-head self-attention sublayer of a Transformer."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.project, self.out = linear(sizes.width, 3 * sizes.width), linear(sizes.width, sizes.width)
        self._heads = sizes.heads

    def forward(
        self, x: Tensor, is_real: Tensor | None = None, is_causal: bool = False, past: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Also returns the keys and values so far, as `past` for the one position that follows."""
        projected = split_heads(self.project(self.enter(x)), 3, self._heads)
        known = projected[:, 1:] if past is None else torch.cat([past, projected[:, 1:]], dim=3)
        query, key, value = projected.unbind(1) if past is None else (projected[:, 0], *known.unbind(1))
        mixed = attend(query, key, value, is_real, is_causal and past is None)
        return self.leave(x, self.out(mixed)), known


class FeedForward(Residual):
    """The feed-forward sublayer of a Transformer."""

    def __init__(self, sizes: Sizes, activation: nn.Module) -> None:
        super().__init__(sizes)
        self.up, self.activation = linear(sizes.width, sizes.feed_forward), activation
        self.down = linear(sizes.feed_forward, sizes.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.leave(x, self.down(self.activation(self.up(self.enter(x)))))


class EncoderLayer(nn.Module):
    """One layer of a Transformer encoder."""

    def __init__(self, sizes: Sizes, activation: nn.Module) -> None:
        super().__init__()
        self.attention, self.feed_forward = SelfAttention(sizes), FeedForward(sizes, activation)

    def forward(self, x: Tensor, is_real: Tensor | None = None) -> Tensor:
        """`x` is [examples, positions, width], and `is_real` false at its padding."""
        return self.feed_forward(self.attention(x, is_real)[0])  # type: ignore[no-any-return]


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.bias)
    return layer


def split_heads(x: Tensor, parts: int, heads: int) -> Tensor:
    """From [examples, positions, parts * width] to [examples, parts, heads, positions, a head's width]."""
    return torch.unflatten(x, -1, (parts, heads, -1)).permute(0, 2, 3, 1, 4)


def attend(
    query: Tensor, key: Tensor, value: Tensor, is_real: Tensor | None, is_causal: bool = False
) -> Tensor:
    mask = None if is_real is None else is_real[:, None, None]
    if not query.is_cpu or key.shape[2] > _SHORT:
        mixed = functional.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal)
        return mixed.transpose(1, 2).flatten(2)
    scores: Tensor = (query @ key.mT) * query.shape[3] ** -0.5
    if is_causal:
        mask = torch.ones(scores.shape[2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores + scores.new_zeros(mask.shape).masked_fill(~mask, -math.inf)
    return (scores.softmax(3) @ value).transpose(1, 2).flatten(2)
