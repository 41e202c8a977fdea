"""After the last step: back to the best weights, and the test split's scores."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from onward import seeds
from onward.checkpoint.codec.modules import ModuleState
from onward.checkpoint.reading import Checkpoint
from onward.checkpoint.tracked import restore_part
from onward.errors import DamageError, RunFailure
from onward.metrics.progress import format_values, say
from onward.run.run import TaskRun
from onward.trainer.blocks import restore_forwards
from onward.trainer.callbacks.averaging import apply_stored_average
from onward.trainer.config.settings import Settings
from onward.trainer.evaluation import Evaluation
from onward.trainer.train_state import TrainState


@dataclass(frozen=True)
class Result:
    """A finished run. `model` holds the best weights, or the last where there is no validation."""

    model: nn.Module
    step: int
    scores: Mapping[str, Mapping[str, Any]]
    """Those weights' scores by split: "valid" and "test"."""


def conclude(run: TaskRun, parts: TrainState, settings: Settings, best: Mapping[str, Any] | None) -> Result:
    scores, chosen = ({"valid": best["scores"]}, best["step"]) if best else ({}, run.step)
    if checkpoint := whole_best(run, best):
        stored = checkpoint.manifest.objects["model"].tensors
        if any(entry.is_left_out and name in parts.freezer.ever_trained for name, entry in stored.items()):
            parts.rebuild_weights()
        with checkpoint:
            restore_part(checkpoint, "model", ModuleState("model", parts.model).restore_weights)
            apply_stored_average(parts.model, checkpoint)
        seeds.set_now(seeds.Moment(chosen, checkpoint.manifest.progress.epoch))  # as when it was validated
    elif parts.average:
        parts.average.put_in_place()
    if "test" in parts.data:
        test = Evaluation(
            run.context.group, parts.objective, parts.data["test"], settings, spared=parts.spared_generators
        )
        scores["test"] = test.scores()
        run.log("test", checkpoint=chosen, **scores["test"])
    say(f"{run.dir}: finished at step {run.step}.")
    for split, values in scores.items():
        say(f"checkpoint {chosen}  {split}  {format_values(values)}")
    restore_forwards(parts.model)
    return Result(parts.model.eval(), run.step, scores)


def whole_best(run: TaskRun, best: Mapping[str, Any] | None) -> Checkpoint | None:
    """None where the model already holds the weights to go on with."""
    if not best or best["step"] == run.step:
        return None
    try:
        checkpoint = Checkpoint(run.context.folder, best["step"])
        run.context.group.on_rank_zero("the best checkpoint", checkpoint.verify)
    except (DamageError, OSError) as error:
        raise RunFailure(
            f"{run.dir} has finished, but its best checkpoint (step {best['step']}) is damaged.\n"
            f"{error}.\n"
            f"Copy it back from a backup and give the same command again, or use the weights of step "
            f"{run.step}: onward export {run.dir} --checkpoint last --out DIR"
        ) from None
    return checkpoint
