"""Turns on deterministic kernels while a run is open. An operation that has none still runs, and is noted."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from onward.run.callback import LoopCallback
from onward.run.context import RunContext

_NO_KERNEL = r"(.*?) does not have a deterministic implementation"
_ATTENTION = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
)


class KernelCallback(LoopCallback):
    """Chooses deterministic kernels, and marks the run as inexact when an operation has none."""

    def __init__(self) -> None:
        self._nondeterministic: list[str] = []
        self._held = ExitStack()
        self._is_on = self._is_on_for_gpu = False

    def on_open(self, context: RunContext) -> None:
        context.held.enter_context(self._held)
        self._make_deterministic()

    def before_loop(self, context: RunContext) -> None:
        self._make_deterministic()  # a GPU may be in use by now

    def on_boundary(self, context: RunContext, is_last: bool) -> None:
        for operation in self._nondeterministic:
            context.log.note_inexact(context.state.position.step, f"{operation} has no deterministic kernel")

    def _make_deterministic(self) -> None:
        """Strict mode, if the user has chosen it, stays."""
        has_gpu = torch.cuda.is_initialized()
        # With several threads, the backward pass of `x[indices]` adds in whatever order they arrive.
        if not self._is_on and (has_gpu or torch.get_num_threads() > 1):
            self._is_on = True
            self._held.enter_context(_warning_mode())
            self._held.enter_context(_noting_warnings(self._nondeterministic))
        if has_gpu and not self._is_on_for_gpu:
            self._is_on_for_gpu = True
            self._held.enter_context(_gpu_settings())
            if torch.is_deterministic_algorithms_warn_only_enabled():
                self._held.enter_context(always_strict(_ATTENTION, "CUDA"))


@contextmanager
def always_strict(operations: tuple[str, ...], dispatch_key: str) -> Iterator[None]:
    """Attention takes its deterministic backward pass only in strict mode, so that is on while it runs."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        for name in operations:
            kernel = torch.library.get_kernel(f"aten::{name}", dispatch_key)
            library.impl(name, partial(_call_strictly, kernel), dispatch_key, with_keyset=True)
    try:
        yield
    finally:
        library._destroy()


def _call_strictly(kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        return kernel.call_boxed(keys, *args, **kwargs)
    finally:
        torch.set_deterministic_debug_mode(mode)


@contextmanager
def _warning_mode() -> Iterator[None]:
    settings: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    if not mode:
        torch.set_deterministic_debug_mode("warn")
        settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        if not mode and torch.get_deterministic_debug_mode() == 1:
            torch.set_deterministic_debug_mode(mode)
            settings.fill_uninitialized_memory = fills


@contextmanager
def _gpu_settings() -> Iterator[None]:
    """cuDNN and Inductor would choose kernels by timing, and cuDNN's attention is never deterministic."""
    from torch._inductor import config as inductor

    benchmark, attention = torch.backends.cudnn.benchmark, torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cudnn.benchmark = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        with inductor.patch(deterministic=True):
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark
        torch.backends.cuda.enable_cudnn_sdp(attention)


@contextmanager
def _noting_warnings(operations: list[str]) -> Iterator[None]:
    """Also in a script that has turned all warnings off."""
    show = warnings.showwarning

    def note(message: Any, *args: Any, **kwargs: Any) -> None:
        if (match := re.match(_NO_KERNEL, str(message))) is None:
            show(message, *args, **kwargs)
        elif match[1] not in operations:
            operations.append(match[1])

    warnings.filterwarnings("default", _NO_KERNEL, UserWarning)
    ours, warnings.showwarning = warnings.filters[0], note
    try:
        yield
    finally:
        with suppress(ValueError):
            warnings.filters.remove(ours)  # type: ignore[attr-defined]
        if warnings.showwarning is note:
            warnings.showwarning = show
