"""Lets a script that set no seed draw again what it drew at its run's first start."""

import os

from onward import script_seeds
from onward.checkpoint.reading import readable
from onward.run.kill_plan import where_to_run
from onward.storage.folder import open_folder


def repeat_draws(dir: str | os.PathLike[str]) -> None:
    """Start torch, NumPy and `random` as they did at the first start of the run in `dir`, if it has begun.

    Call it before the script draws anything. It is for a run that began without a seed.
    """
    newest = next(readable(open_folder(where_to_run(dir))), None)
    if origin := newest and newest.manifest.seed_origin:
        script_seeds.start_from(origin.torch_seed, origin.numpy_entropy, origin.random_state)
