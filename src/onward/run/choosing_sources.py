"""Makes the `BatchSource` for what the user has given to `run.batches` or `run.steps`."""

import warnings
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from onward.checkpoint.discovery.interpreter import wraps
from onward.data.loading import Collate, Loader
from onward.data.own_generators import OwnGenerators, Spared
from onward.data.plan import Batching, Plan, at_least
from onward.data.samplers import Sampler
from onward.data.shards import Seeding, Sharded
from onward.data.streams import Cursor, is_hugging_face, is_stream
from onward.data.users_loader import UsersLoader
from onward.errors import OnwardError, OnwardWarning
from onward.run.batch_sources import BatchSource, IndexedSource, Slicing, StepNumbers, Unshared
from onward.run.context import RunContext
from onward.run.loader_source import LoaderSource
from onward.run.sharded_rows import ShardedRows
from onward.run.stream_rows import Ahead, Rows, WholeRows, WholeRowsAhead
from onward.run.stream_source import StreamSource, portion_of

_OF_LOADERS = (DataLoader, _BaseDataLoaderIter)


@dataclass
class DataSpec:
    """Holds the user's choices for a loop's data, not yet checked."""

    data: Any
    batching: Batching
    collate: Collate | None
    workers: int
    accumulate: int | None = None

    @property
    def dataset(self) -> Any:
        return self.data.dataset if isinstance(self.data, DataLoader) else self.data

    def source(self, context: RunContext, slicing: Slicing) -> BatchSource:
        if context.state.epoch_begun:
            parts = {"data": self.dataset, "weights": self.batching.weights}
            parts = context.checkpointer.restorer.epochs_data(parts, context.state.is_replaying)
            self.data = self.data if isinstance(self.data, DataLoader) else parts["data"]
            self.batching = self.batching._replace(weights=parts["weights"])
        if isinstance(self.data, DataLoader):
            self._require_defaults("with a DataLoader, which has its own. Set it there, or leave it out")
            return self._from_loader(context, Unshared(slicing.group) if slicing.gives_all_work else slicing)
        if self.accumulate is not None:
            raise OnwardError(
                "accumulate gathers a DataLoader's batches. Give one, or use run.steps(slices=)."
            )
        if self.data is None:
            self._require_defaults("without a data set. Give one, or leave it out")
            return StepNumbers(slicing, context.state.first_step)
        if not is_stream(self.data):
            loader = _loader(context, self.data, self.collate, at_least(0, "workers", self.workers) or 0)
            return IndexedSource(Plan(self.data, self.batching, context.order_seed), loader, slicing)
        if self.batching.batch_size is None and wraps(self.data, lambda each: isinstance(each, _OF_LOADERS)):
            raise OnwardError(
                f"The DataLoader is inside a {type(self.data).__name__}. Give the loader itself, and wrap "
                "what comes back, as in tqdm(run.batches(loader)). To pair two loaders, join their data sets."
            )
        if self.batching.epoch_size:
            raise OnwardError(
                "A stream's epoch ends when it does, so epoch_size does not apply. Count in steps."
            )
        workers = at_least(0, "workers", self.workers) or 0
        return _from_stream(context, self.data, self.batching, slicing, self.collate, workers)

    def _from_loader(self, context: RunContext, slicing: Slicing) -> BatchSource:
        given, users, seed, spared = self.data, UsersLoader(self.data), context.order_seed, _spared(context)
        accumulate = at_least(1, "accumulate", self.accumulate)
        if is_stream(given.dataset):
            batching = Batching(given.batch_size or 1, drop_last=given.drop_last)
            return _from_stream(
                context, given.dataset, batching, slicing, users.collate, given.num_workers, users, accumulate
            )
        sampler = Sampler(given, seed, spared, joins_ranks=not isinstance(slicing, Unshared))
        loader = _loader(context, given.dataset, users.collate, given.num_workers)
        loader.worker_init, loader.is_batched = given.worker_init_fn, sampler.is_batched
        return LoaderSource(users, sampler, loader, slicing, accumulate)

    def _require_defaults(self, circumstance: str) -> None:
        given = self.batching._asdict() | {"collate": self.collate, "workers": self.workers or None}
        if idle := [name for name, value in given.items() if value is not Batching._field_defaults.get(name)]:
            raise OnwardError(f"{idle[0]} has no effect {circumstance}.")


def _from_stream(
    context: RunContext,
    stream: Any,
    batching: Batching,
    slicing: Slicing,
    collate: Collate | None,
    workers: int,
    users: UsersLoader | None = None,
    accumulate: int | None = None,
) -> BatchSource:
    seed, spared, portion = context.order_seed, _spared(context), portion_of(batching, accumulate)
    marks, is_shared = context.tracked.generator_marks, not isinstance(slicing, Unshared)
    is_of_format_1 = not context.seed.origin
    if isinstance(stream, Sharded) and not is_shared and slicing.group.size > 1:
        raise OnwardError(
            "Every process's DataLoader would read the same shards. Give the stream itself and a batch_size."
        )
    sharded = stream if isinstance(stream, Sharded) and is_shared else None
    if is_hugging_face(stream) and is_shared and not is_of_format_1:
        from onward.data.hugging_face import split

        sharded = split(stream)
    rows: Rows
    if sharded:
        rows = ShardedRows(sharded, portion, slicing, Seeding(seed, spared), Ahead(workers, marks))
    else:
        cursor = Cursor(stream, seed=seed, is_shared=is_shared)
        cursor.seed_own_generators(spared)
        rows = whole = WholeRows(cursor, portion)
        if workers and not users and is_of_format_1:  # whose stream may read what the loop changes
            message = "`workers` has no effect on the stream of a run that began in format 1."
            warnings.warn(message, OnwardWarning, stacklevel=1)
        elif workers and not users:
            rows = WholeRowsAhead(whole, marks)
    loader = Loader(None, collate, seed, 0, generators=OwnGenerators([collate], spared))
    source = StreamSource(stream, rows, portion, slicing, loader, users, accumulate)
    source.identity |= sharded.identity if sharded else {"shards": None} if is_hugging_face(stream) else {}
    return source


def _spared(context: RunContext) -> Spared:
    return context.tracked.objects.values() if context.seed.origin else None


def _loader(context: RunContext, dataset: Any, collate: Collate | None, workers: int) -> Loader:
    generators = OwnGenerators([dataset, collate], _spared(context))
    return Loader(dataset, collate, context.seed.value, workers, context.tracked.generator_marks, generators)
