"""Refuses what the adapter cannot resume exactly."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

import onward
from onward.adapters.huggingface import private

_OR_DETACH = "or leave onward.attach() out"


def require_supported(trainer: Any, dir: str | os.PathLike[str], is_search: bool = False) -> None:
    for what, cure in _obstacles(trainer, is_search):
        raise onward.OnwardError(f"onward.attach() cannot resume {what} exactly. {cure}, {_OR_DETACH}.")
    output = trainer.args.output_dir
    if "://" not in os.fspath(dir) and Path(output).resolve().is_relative_to(Path(dir).resolve()):
        raise onward.OnwardError(
            f"The Trainer writes to {output}, and the run needs a folder to itself. Give onward.attach() "
            f"another, such as {os.path.join(output, 'onward')!r}."
        )


def _obstacles(trainer: Any, is_search: bool) -> Iterator[tuple[str, str]]:
    version, base, args, kind = transformers.__version__, transformers.Trainer, trainer.args, type(trainer)
    if version.partition(".")[0] != "5" or not all(hasattr(base, name) for name in private.METHODS):
        yield f"the Trainer of transformers {version}", "Install transformers 5.27 or a later 5.x"
    if is_search:
        yield "a hyperparameter search", "Attach a new Trainer and folder for each trial"
    if hasattr(trainer, private.GENERATED_BATCHES):
        yield f"{kind.__name__}, which keeps generated batches,", "Use a trainer that reads its batches"
    for name in private.LOOPS:
        if getattr(kind, name) is not getattr(base, name):
            yield f"{kind.__name__}, which has its own {name},", "Override training_step in its place"
    settings = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP": trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled,
        "tensor or context parallelism": trainer.is_distributed_loading_by_transformers
        or trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1,
        "XLA": args.device.type == "xla",
        "auto_find_batch_size": args.auto_find_batch_size,
        "enable_jit_checkpoint": args.enable_jit_checkpoint,
        "dispatch_batches": args.accelerator_config.dispatch_batches,
    }
    yield from ((f"a run with {name}", "Turn that off") for name, is_on in settings.items() if is_on)
    if args.n_gpu > 1:
        yield "DataParallel, on several GPUs in one process,", "Start the script with torchrun"
