"""Makes a Lightning `Trainer` resume exactly."""

import os
from collections.abc import Mapping
from typing import Any

from onward import OnwardError
from onward.adapters.lightning.fitting import Fit
from onward.adapters.lightning.internals import Internals
from onward.adapters.lightning.overrides import Override
from onward.adapters.lightning.refusals import require_supported_trainer
from onward.toolkit import say


def attach(trainer: Any, dir: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
    """Make `trainer.fit(...)` start or resume the run in `dir`."""
    if isinstance(trainer.fit, Override):
        raise OnwardError("This Trainer is attached to a run already. Make a new one for each run.")
    require_supported_trainer(trainer)
    if trainer.fast_dev_run:
        say(f"With fast_dev_run, Onward saves nothing, and leaves {dir} alone.")
        return
    inside, own_fit, has_ended = Internals(trainer), trainer.fit, False

    def fit(*args: Any, **kwargs: Any) -> None:
        nonlocal has_ended
        if has_ended:
            raise OnwardError(
                f"This Trainer has finished the run in {dir}, and a restart could not tell a second fit() "
                "from the first. Attach a new Trainer: to the same folder for more epochs, or to another."
            )
        this = Fit(inside, dir, options)
        with inside.handing_over(this.train):
            own_fit(*args, **kwargs)
        has_ended = this.has_ended  # not after a Tuner's fit, which never reaches the loop

    trainer.fit = Override(trainer, "fit", fit)
