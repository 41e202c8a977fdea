"""Refuses embeddings and output layers whose rows stand for other tokens or classes than the model's.

Shapes cannot tell, since two vocabularies often have one size. The files beside the weights can.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from onward.checkpoint.codec.values import memory_key
from onward.checkpoint.layout import ASSETS
from onward.errors import OnwardError
from onward.storage.folder import open_folder
from onward.trainer.task import Task, exported_files
from onward.trainer.vocabulary import ReadFile, Vocabulary
from onward.trainer.warm_start.contents import reading, unreadable
from onward.trainer.warm_start.selection import Selection, summary


def require_same_ids(
    task: Task, model: nn.Module, selections: Sequence[Selection], targets: Mapping[str, Tensor]
) -> None:
    if not (vocabularies := task.vocabularies(model)):
        return
    own_files = exported_files(task)
    members = [(each, _tensors_of(each, targets)) for each in vocabularies]
    for selection in selections:
        faults: list[str] = []
        keys: list[str] = []
        for vocabulary, names in members:
            taken = [key for key, name in selection.taken.items() if name in names]
            if not taken or not (ours := vocabulary.names(own_files.get)):
                continue
            # A rename may move a tensor from one vocabulary's place to another's.
            there = vocabulary if taken[0] in names else next((v for v, n in members if taken[0] in n), None)
            theirs = _source_names(there or vocabulary, selection.source.location)
            # Where one list only goes further, as with added tokens, every shared id means the same.
            if moved := [i for i, (a, b) in enumerate(zip(theirs, ours, strict=False)) if a != b]:
                first, keys = moved[0], keys + taken
                faults.append(
                    f"{len(moved):,} of {len(ours):,} ids stand for other {vocabulary.noun} there, such as "
                    f"{first} for {theirs[first][:40]!r} and not {ours[first][:40]!r}. {vocabulary.cure}"
                )
        if faults:
            rows = "\n  ".join(dict.fromkeys(fault.strip() for fault in faults))
            raise OnwardError(
                f"{selection.contents.label} was learnt with another vocabulary or other classes.\n\n"
                f"  {rows}\n\nTo leave those weights fresh, add them to init.skip: "
                f"{summary(keys, selection.weights)}."
            )


def _tensors_of(vocabulary: Vocabulary, targets: Mapping[str, Tensor]) -> set[str]:
    """Return the names of a vocabulary's tensors, a tied one under each of its names."""
    places = {
        memory_key(tensor)
        for part in vocabulary.parts
        if part is not None
        for tensor in ([part] if isinstance(part, Tensor) else part.parameters())
    }
    return {name for name, target in targets.items() if not target.is_sparse and memory_key(target) in places}


def _source_names(vocabulary: Vocabulary, location: str) -> Sequence[str]:
    with reading(location):
        try:
            return [str(name) for name in vocabulary.names(_files_beside(location)) or ()]
        except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
            raise unreadable(f"the list of {vocabulary.noun} in {location}", error) from None


def _files_beside(location: str) -> ReadFile:
    """Return a reader of the files beside a source's weights, or in the assets of a run or an export."""
    if not (folder := open_folder(location)).names():
        parent, _, file = location.rstrip("/").rpartition("/")
        if not file.startswith(("model.", "pytorch_model.")):  # its neighbours may be another model's
            return lambda name: None
        folder = open_folder(parent or "/")

    def read(name: str) -> bytes | None:
        return next((folder.read(each) for each in (f"{ASSETS}/{name}", name) if folder.size(each)), None)

    return read
