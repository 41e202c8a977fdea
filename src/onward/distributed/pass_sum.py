"""Sums the gradients of one pass over a step's slices, from each `.grad` to the total on all ranks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

import torch
from torch import Tensor

from onward.distributed.exchange import Exchange
from onward.distributed.group import Group
from onward.distributed.marks import Marks
from onward.distributed.ordered_sum import Gradients, OrderedSum, Subtree, add, spans_by_process
from onward.errors import OnwardError


class Holding(NamedTuple):
    """Which gradients a rank has, as it tells the others once its slices are done."""

    used: int
    """A bit for each parameter that has a dense gradient there."""
    sparse: list[Subtree]
    """Sparse gradients are small and of no fixed size, so they travel whole."""


class PassSum:
    """Sums dense and sparse gradients apart, under the parameters' numbers, and joins them at the end."""

    def __init__(
        self, group: Group, parameters: list[Tensor], weights: list[float], overlaps: bool, marks: Marks
    ) -> None:
        """`weights` has each slice's factor."""
        self._weights = weights
        self._marks = marks
        self._group = group
        self._parameters = parameters
        self._spans = spans_by_process(len(weights), group.size)
        self._earlier = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        self._dense, self._sparse = OrderedSum(), OrderedSum()
        self._used = 0
        # To send during the backward pass, room is made for every trainable parameter, used or not.
        self._early = 0
        if overlaps and group.size > 1:
            self._early = sum(
                parameter.requires_grad << number for number, parameter in enumerate(parameters)
            )
        self._exchange = self._exchange_for(self._early) if self._early else None

    def take(self, index: int) -> None:
        """Take the gradients that a slice has left."""
        weight = self._weights[index]
        dense: Gradients = {}
        sparse: Gradients = {}
        for number, parameter in enumerate(self._parameters):
            if (gradient := parameter.grad) is not None:
                (sparse if gradient.is_sparse else dense)[number] = gradient
                parameter.grad = None
        if not weight:  # a mean over nothing is NaN, even times 0
            dense, sparse = {}, {}
        elif weight != 1 and (dense or sparse):
            torch._foreach_mul_([*dense.values(), *sparse.values()], weight)
        self._dense.add(Subtree(index, 1, dense))
        self._sparse.add(Subtree(index, 1, sparse))

    @contextmanager
    def sending(self, index: int) -> Iterator[None]:
        """Send each gradient as soon as the backward pass has computed it.

        This is for the last backward pass of this rank's last slice, whose weight must be 1.
        """
        with ExitStack() as hooks:
            for number, parameter in enumerate(self._parameters if self._exchange else ()):
                if parameter.requires_grad and self._early >> number & 1:
                    send = partial(self._send_early, index, number)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(send))
            yield

    def holding(self) -> Holding:
        """Return what this rank holds, after sending whatever does not depend on what the others hold."""
        for subtree in self._dense.subtrees:
            self._used |= sum(1 << number for number in subtree.gradients)
        if self._exchange:
            self._send_the_rest(self._exchange)
        subtrees = self._sparse.subtrees if any(s.gradients for s in self._sparse.subtrees) else []
        return Holding(self._used, [Subtree(*s[:2], _on_cpu(s.gradients)) for s in subtrees])

    def finish(self, holdings: list[Holding]) -> None:
        """Add the total to whatever `.grad` held before the pass."""
        if self._group.size == 1:
            dense, sparse = self._dense.total(), self._sparse.total()
        else:
            dense, sparse = self._dense_total(holdings), self._sparse_total(holdings)
        for number, (parameter, gradient) in enumerate(zip(self._parameters, self._earlier, strict=True)):
            for totals in (dense, sparse):
                if number in totals:
                    gradient = add(gradient, totals[number])
            parameter.grad = gradient

    def _dense_total(self, holdings: list[Holding]) -> Gradients:
        used = reduce(or_, (holding.used for holding in holdings))
        totals = self._exchange.finish() if self._exchange else {}
        if rest := used & ~self._early:
            exchange = self._exchange_for(rest)
            self._send_the_rest(exchange)
            totals |= exchange.finish()
        return {number: total for number, total in totals.items() if used >> number & 1}

    def _sparse_total(self, holdings: list[Holding]) -> Gradients:
        if not any(holding.sparse for holding in holdings):
            return {}
        total = OrderedSum()
        for spans, holding in zip(self._spans, holdings, strict=True):
            for first, size, gradients in holding.sparse or [Subtree(*span, {}) for span in spans]:
                moved = {number: g.to(self._parameters[number].device) for number, g in gradients.items()}
                total.add(Subtree(first, size, moved))
        return total.total()

    def _exchange_for(self, used: int) -> Exchange:
        last_first = reversed(list(enumerate(self._parameters)))  # as a backward pass reaches them
        return Exchange(self._group, self._spans, {n: p for n, p in last_first if used >> n & 1}, self._marks)

    def _send_early(self, index: int, number: int, parameter: Tensor) -> None:
        assert self._exchange is not None
        if (gradient := parameter.grad) is None or gradient.is_sparse:
            return
        if not self._exchange.awaits(number):
            raise OnwardError(
                "A parameter got its gradient twice in one backward pass, after it had been sent to the "
                "others. Reentrant checkpointing of shared weights does that: set use_reentrant=False."
            )
        parameter.grad = None
        own = self._dense.take(number)
        own.add(Subtree(index, 1, {number: gradient}))
        self._used |= 1 << number
        self._exchange.put(number, [subtree.gradients.get(number) for subtree in own.subtrees])

    def _send_the_rest(self, exchange: Exchange) -> None:
        for number in filter(exchange.awaits, reversed(range(len(self._parameters)))):
            exchange.put(number, [subtree.gradients.pop(number, None) for subtree in self._dense.subtrees])


def _on_cpu(gradients: Gradients) -> Gradients:
    return {number: gradient.cpu() for number, gradient in gradients.items()}
