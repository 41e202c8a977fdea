"""What a recipe or an adapter may use beside `onward` itself. The built-in ones import nothing else."""

import os
from collections.abc import Sequence

from torch import nn

from onward.checkpoint.discovery.kinds import pass_over
from onward.checkpoint.layout import ASSETS, LORA, RUN_FILE, read_run_file
from onward.errors import missing_extra, suggestion
from onward.metrics.progress import printable, say
from onward.run.adapting import DrivenRun, is_drill, start_at
from onward.storage.folder import open_folder
from onward.trainer.caching import may_store
from onward.trainer.config.setting_types import Listed, Section, Word
from onward.trainer.devices import to_device
from onward.trainer.evaluation import evaluating
from onward.trainer.vocabulary import ReadFile, Vocabulary, json_list
from onward.trainer.warm_start.loading import warm_start
from onward.trainer.warm_start.settings import InitSettings

__all__ = [
    "ASSETS",
    "LORA",
    "DrivenRun",
    "Listed",
    "ReadFile",
    "Section",
    "Vocabulary",
    "Word",
    "evaluating",
    "is_drill",
    "is_run",
    "json_list",
    "load_weights",
    "may_store",
    "missing_extra",
    "pass_over",
    "printable",
    "read_asset",
    "say",
    "start_at",
    "suggestion",
    "to_device",
]


def is_run(folder: str | os.PathLike[str]) -> bool:
    """Tell whether a local folder is the folder of a run."""
    return os.path.isfile(os.path.join(folder, RUN_FILE)) and bool(read_run_file(open_folder(folder)))


def read_asset(location: str | os.PathLike[str], name: str) -> bytes | None:
    """Read a file that `Task.export` wrote, from a run or an export. None if there is no such file."""
    folder = open_folder(location)
    found = (path for path in (f"{ASSETS}/{name}", name) if folder.size(path) is not None)
    return next(map(folder.read, found), None)


def load_weights(model: nn.Module, source: str, only: Sequence[str] = ()) -> None:
    """Fill the model as the settings `init.from` and `init.only` would, and print what was taken."""
    say(warm_start(model, [InitSettings.model_validate({"from": source, "only": list(only)})]).report)
