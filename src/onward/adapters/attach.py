"""`onward.attach`: the one line that makes another trainer resume exactly."""

import os
from importlib import import_module
from typing import Any

import onward

# By the package of the trainer's base class, which is imported only if it is in use.
_ADAPTERS = {"transformers": "huggingface", "lightning": "lightning", "pytorch_lightning": "lightning"}


def attach(trainer: Any, dir: str | os.PathLike[str], **options: Any) -> None:
    """Make `trainer.train()` or `trainer.fit(...)` start or resume the run in `dir`, exactly.

    `trainer` is a Hugging Face or Lightning `Trainer`. The options are those of `Run`.
    """
    bases = (kind for kind in type(trainer).__mro__ if kind.__name__ == "Trainer")
    packages = (kind.__module__.partition(".")[0] for kind in bases)
    if (adapter := next((_ADAPTERS[name] for name in packages if name in _ADAPTERS), None)) is None:
        raise onward.OnwardError(
            f"onward.attach() takes a Hugging Face or Lightning Trainer, not a {type(trainer).__name__}. "
            "For a loop of your own, use onward.Run."
        )
    import_module(f"onward.adapters.{adapter}").attach(trainer, dir, options)
