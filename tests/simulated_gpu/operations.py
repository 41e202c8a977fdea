"""Gives each operation a CUDA kernel, and lists those in which CUDA differs from the CPU."""

import re
from enum import IntFlag

import torch

from simulated_gpu import library


class Trait(IntFlag):
    """The same as `Trait` in kernels.cpp."""

    SYNCS = 1
    NOT_DETERMINISTIC = 2
    INDEXES = 4
    COPIES = 8
    SYNCS_WITHOUT_SIZE = 16


_TRAITS = {
    # The host needs a value, or the size of the result.
    Trait.SYNCS: r"_local_scalar_dense|equal|nonzero|masked_select|_?unique.*|bincount|histc|_ctc_loss",
    # From the documentation of torch.use_deterministic_algorithms.
    Trait.NOT_DETERMINISTIC: r"(avg_pool3d|_?adaptive_(avg_pool.d|max_pool2d)|fractional_max_pool.d"
    r"|upsample_(.*linear|bicubic).d|reflection_pad.d|_ctc_loss|grid_sampler_.d)_backward"
    r"|max_unpool.d|nll_loss2d_forward|put_|histc",
    Trait.INDEXES: r"index|_index_put_impl_",
    Trait.COPIES: r"copy_",
    Trait.SYNCS_WITHOUT_SIZE: r"repeat_interleave",
}
# These have no CPU kernel of their own. The first choose one by the device, and the last are never reached.
_ALSO = (
    *("copy_", "convolution", "convolution_backward"),
    *("_scaled_dot_product_flash_attention_backward", "_scaled_dot_product_efficient_attention_backward"),
)
_aten = torch.ops.aten
_kernels = torch.library.Library("aten", "IMPL")


def register():
    names = {*torch._C._dispatch_get_registrations_for_dispatch_key("CPU"), *(f"aten::{n}" for n in _ALSO)}
    for name, kernel in _OWN.items():
        _kernels.impl(name, kernel, "CUDA")
    for name, cell in _CELLS.items():
        for key in ("CUDA", "AutogradCUDA"):  # so that autograd follows the parts
            _kernels.impl(name, cell, key)
    for full_name in names - {f"aten::{name}" for name in _OWN}:
        name, _, overload = full_name.partition(".")
        space, _, short = name.partition("::")
        if space in ("aten", "c10d"):
            traits = sum(trait for trait, pattern in _TRAITS.items() if re.fullmatch(pattern, short))
            library().add_kernel(name.encode(), overload.encode(), traits)


def _dropout(values, chance, is_training):
    """The CPU's kernel would draw from the CPU's generator."""
    kept = 1.0 if is_training is False else 1 - chance
    mask = torch.empty_like(values, dtype=torch.bool).bernoulli_(kept)
    return values * mask * (1 / kept if kept else 0), mask


def _widening(operation):
    """Only CUDA's softmax reads fp16 and writes fp32."""

    def kernel(values, dim, widens):
        values = values.float() if widens else values
        return operation(values, dim, False, out=values.new_empty(values.shape))

    return kernel


def _narrowing(operation):
    def kernel(gradient, output, dim, dtype):
        result = gradient.new_empty(gradient.shape)
        return operation(gradient, output, dim, gradient.dtype, result).to(dtype)

    return kernel


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    let_in, keep, new, let_out = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + let_in.sigmoid() * new.tanh()
    return let_out.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    ours, theirs = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    new = (ours[2] + (ours[0] + theirs[0]).sigmoid() * theirs[2]).tanh()
    return new + (ours[1] + theirs[1]).sigmoid() * (hidden - new), from_input


_OWN = {
    "native_dropout": _dropout,
    "record_stream": lambda tensor, stream: None,
    "_softmax": _widening(_aten._softmax.out),
    "_log_softmax": _widening(_aten._log_softmax.out),
    "_softmax_backward_data": _narrowing(
        lambda *given: _aten._softmax_backward_data.out(*given[:4], grad_input=given[4])
    ),
    "_log_softmax_backward_data": _narrowing(
        lambda *given: _aten._log_softmax_backward_data.out(*given[:4], out=given[4])
    ),
}
_CELLS = {"_thnn_fused_lstm_cell": _lstm_cell, "_thnn_fused_gru_cell": _gru_cell}
