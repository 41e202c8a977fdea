"""Cross-entropy over a large vocabulary, some tokens at a time, so that the logits never exist at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

_LOGITS_AT_ONCE = 2**23


def summed_loss(
    logits_of: Callable[[Tensor], Tensor], weights: list[Tensor], hidden: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Give the summed loss and, outside training, the count of right guesses. `logits_of` uses `weights`."""
    rows = max(128, _LOGITS_AT_ONCE // len(weights[0]))
    learns = torch.is_grad_enabled()
    trained = [weight for weight in weights if learns and weight.requires_grad]
    return _Chunked.apply(logits_of, rows, learns, targets, hidden, *trained)  # type: ignore[no-any-return]


class _Chunked(torch.autograd.Function):
    """Takes each chunk's gradients at once, since computing its logits again would cost half as much more."""

    @staticmethod
    def forward(
        ctx: Any, logits_of: Any, rows: int, learns: bool, targets: Tensor, hidden: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        total, right = hidden.new_zeros((), dtype=torch.float32), targets.new_zeros(())
        of_hidden, of_weights = torch.zeros_like(hidden), [torch.zeros_like(weight) for weight in weights]
        for start in range(0, len(targets), rows):
            own = slice(start, start + rows)
            with torch.set_grad_enabled(learns):
                logits = logits_of(part := hidden[own].detach().requires_grad_(learns))
                loss = cross_entropy(logits, targets[own], reduction="sum")
            if learns:
                of_hidden[own], *others = torch.autograd.grad(loss, [part, *weights])
                for so_far, gradient in zip(of_weights, others, strict=True):
                    so_far += gradient
            else:
                right += (logits.argmax(1) == targets[own]).sum()
            total += loss.detach()
        ctx.save_for_backward(of_hidden, *of_weights)
        ctx.mark_non_differentiable(right)
        return total, right

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *(gradient * scale for gradient in ctx.saved_tensors)
