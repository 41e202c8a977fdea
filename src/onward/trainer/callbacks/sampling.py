"""Writes what the task's `sample` gives to `samples/` and to TensorBoard."""

import io
import math
import re
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from onward import seeds
from onward.checkpoint.layout import SAMPLES
from onward.errors import OnwardError
from onward.intervals import Moments
from onward.run.callback import LoopCallback
from onward.run.context import RunContext
from onward.run.rescue import saving_on_failure
from onward.trainer.config.settings import Settings
from onward.trainer.devices import autocast
from onward.trainer.evaluation import evaluating
from onward.trainer.task import Task
from onward.trainer.train_state import TrainState


class SamplingCallback(LoopCallback):
    """Makes samples when they are due. They leave no mark in the state, so their timing may change freely."""

    def __init__(self, parts: TrainState, settings: Settings) -> None:
        self._parts = parts
        self._seed = settings.seed
        self._moments = Moments.of(settings.samples.every, settings.samples.at)
        can_sample = type(parts.objective.task).sample is not Task.sample
        self.is_wanted = can_sample and bool(self._moments.every or self._moments.at)

    def on_boundary(self, context: RunContext, is_last: bool) -> None:
        at, ends_next = context.state.position, context.state.ended_for_good
        is_due = is_last or (not ends_next and self._moments.include(at.step, at.epoch, at.batch_index))
        if is_due and context.stops.is_agreed:
            context.stops.forgo_witness()
        elif is_due:
            with saving_on_failure(context), context.account.of("sampling"):
                self._sample(context, at.step)

    def _sample(self, context: RunContext, step: int) -> None:
        objective, average = self._parts.objective, self._parts.average
        if not (context.group.is_rank_zero or objective.is_sharded):
            return
        with average.in_place() if average else nullcontext(), evaluating(objective.model):
            seeds.seed_globals(self._seed, "sample")  # the same noise each time, so that samples compare
            with autocast(objective.device, objective.precision):
                samples = objective.gathered(lambda: objective.task.sample(objective.model))
        for name, sample in samples.items():
            stem = f"{SAMPLES}/{re.sub(r'[^A-Za-z0-9_.-]+', '_', name).lstrip('.')[:100]}-{step:08d}"
            if isinstance(sample, Tensor):
                context.log.write_sample(f"{stem}.png", name, step, as_png(name, sample))
            else:
                text = sample if isinstance(sample, str) else "\n".join(map(str, sample))
                context.log.write_sample(f"{stem}.txt", name, step, text)


def as_png(name: str, images: Tensor) -> bytes:
    """Several images go in a grid that is about square."""
    from PIL import Image

    batch = images.detach().cpu().float()
    batch = batch[(None,) * max(0, 4 - batch.ndim)]
    if batch.ndim != 4 or batch.shape[1] not in (1, 3, 4) or not batch.numel():
        raise OnwardError(
            f"The sample `{name}` has shape {list(images.shape)}. Give images as ([N,] C, H, W), with 1, 3 "
            "or 4 channels, and anything else as text."
        )
    count, channels, height, width = batch.shape
    columns = math.ceil(math.sqrt(count))
    padded = torch.cat([batch, batch.new_zeros(-count % columns, channels, height, width)])
    grid = (
        padded.view(-1, columns, channels, height, width).permute(0, 3, 1, 4, 2).flatten(0, 1).flatten(1, 2)
    )
    pixels: Any = (grid.nan_to_num().clamp(0, 1) * 255).round().byte().squeeze(2).numpy()
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()
