"""Makes a Hugging Face `Trainer` resume exactly."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import onward
from onward.adapters.huggingface.refusals import require_supported
from onward.adapters.huggingface.training import Training


def attach(trainer: Any, dir: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
    """Make `trainer.train()` start or resume the run in `dir`."""
    if getattr(trainer.train, "func", None) is _train:
        raise onward.OnwardError("This Trainer is attached already. Call onward.attach() once for each.")
    require_supported(trainer, dir)
    trainer.train = partial(_train, trainer, trainer.train, dir, options)


def _train(
    trainer: Any,
    train: Any,
    dir: str | os.PathLike[str],
    options: Mapping[str, Any],
    /,
    resume_from_checkpoint: str | os.PathLike[str] | bool | None = None,
    trial: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    require_supported(trainer, dir, is_search=trial is not None)
    with Training(trainer, dir, options, resume_from_checkpoint).hooked():
        return train(None, None, *args, **kwargs) if args else train(**kwargs)
