"""Sends metrics to Weights & Biases, which its own environment variables set up.

Online, the run is resumed, and its summary says how far it has got. An offline run cannot be resumed, and
a kill tears its file, so each start writes the whole log anew and removes the earlier copies.

W&B takes nothing more for one of its steps once that is closed, as it is by a stop. The training step's
later rows then go into W&B's next step, so charts are drawn against a `step` that each row carries.
"""

import math
import shutil
from pathlib import Path
from typing import Any

import wandb

_STEP = "step"
_ROWS = "onward/rows"  # how many rows of that step have been sent
_WANDB_STEP = "onward/wandb_step"  # after a resume `run.step` may be 0, and the summary may lack `_step`


class Tracker:
    """Resumes or creates the W&B run, and sends it the rows that it does not have yet."""

    def __init__(self, id: str, name: str, settings: dict[str, Any]) -> None:
        # The machine's load, the console and the code would be this process's, not the training's.
        own = wandb.Settings(silent=True, console="off", x_disable_stats=True, x_disable_meta=True)
        self._run = run = wandb.init(id=id, name=name, resume="allow", settings=own, reinit="finish_previous")
        run.config.update(settings, allow_val_change=True)
        for key in (_STEP, _ROWS, _WANDB_STEP):
            run.define_metric(key, hidden=True)
        run.define_metric("*", step_metric=_STEP)
        summary = dict(run.summary)
        closed = summary.get(_WANDB_STEP, summary.get("_step", run.step - 1))
        self._sent = (summary.get(_STEP, closed), summary.get(_ROWS, math.inf))
        self._place = (-1, 0)
        self._wandb_step = closed + 1
        self._open_names: set[str] = set()
        if run.offline:
            folder = Path(run.dir).parent
            for earlier in set(folder.parent.glob(f"offline-run-*-{id}")) - {folder}:
                shutil.rmtree(earlier, ignore_errors=True)

    def send(self, rows: list[tuple[int, dict[str, float]]]) -> None:
        for step, values in rows:
            is_new_step = step != self._place[0]
            self._place = (step, 1 if is_new_step else self._place[1] + 1)
            if self._place <= self._sent:
                continue
            # Rows of one step become one, unless a value would replace another.
            if self._open_names and (is_new_step or self._open_names & values.keys()):
                self._wandb_step, self._open_names = self._wandb_step + 1, set()
            self._wandb_step = max(self._wandb_step, step)
            place = {_STEP: step, _ROWS: self._place[1], _WANDB_STEP: self._wandb_step}
            self._open_names |= {*values, *place}
            self._run.log(values | place, step=self._wandb_step)

    def end(self, ending: str) -> None:
        if ending == "stopped":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(ending != "finished"))
