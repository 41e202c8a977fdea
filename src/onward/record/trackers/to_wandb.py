"""Weights & Biases, set up by its own variables.

Online, the run is resumed, and says which step comes next. An offline run cannot be resumed, and a kill
tears its file, so each start writes the whole log anew and removes the earlier copies.
"""

import shutil
from pathlib import Path
from typing import Any

import wandb


class Tracker:
    def __init__(self, id: str, name: str, settings: dict[str, Any]) -> None:
        # The machine's load, the console and the code would be this process's, not the training's.
        own = wandb.Settings(silent=True, console="off", x_disable_stats=True, x_disable_meta=True)
        self._run = run = wandb.init(id=id, name=name, resume="allow", settings=own, reinit="finish_previous")
        run.config.update(settings, allow_val_change=True)
        self._first_step = run.step
        if run.offline:
            folder = Path(run.dir).parent
            for earlier in set(folder.parent.glob(f"offline-run-*-{id}")) - {folder}:
                shutil.rmtree(earlier, ignore_errors=True)

    def send(self, rows: list[tuple[int, dict[str, float]]]) -> None:
        for step, values in rows:
            if step >= self._first_step:
                self._run.log(values, step=step)  # rows of one step become one

    def end(self, ending: str) -> None:
        if ending == "stopped":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(ending != "finished"))
