"""Makes the `BatchSource` for what the user has given to `run.batches` or `run.steps`."""

from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from onward.checkpoint.discovery.interpreter import wraps
from onward.data.loading import Collate, Loader
from onward.data.own_generators import OwnGenerators, Spared
from onward.data.plan import Batching, Plan, at_least
from onward.data.samplers import Sampler
from onward.data.streams import is_stream
from onward.data.users_loader import UsersLoader
from onward.errors import OnwardError
from onward.run.batch_sources import BatchSource, IndexedSource, Slicing, StepNumbers, Unshared
from onward.run.context import RunContext
from onward.run.loader_source import LoaderSource
from onward.run.stream_source import StreamSource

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
        seed, spared = context.order_seed, _spared(context)
        if not is_stream(self.data):
            loader = _loader(context, self.data, self.collate, at_least(0, "workers", self.workers) or 0)
            return IndexedSource(Plan(self.data, self.batching, seed), loader, slicing)
        if self.batching.batch_size is None and wraps(self.data, lambda each: isinstance(each, _OF_LOADERS)):
            raise OnwardError(
                f"The DataLoader is inside a {type(self.data).__name__}. Give the loader itself, and wrap "
                "what comes back, as in tqdm(run.batches(loader)). To pair two loaders, join their data sets."
            )
        if self.batching.epoch_size:
            raise OnwardError(
                "A stream's epoch ends when it does, so epoch_size does not apply. Count in steps."
            )
        return StreamSource(self.data, self.batching, seed, slicing, self.collate, self.workers, spared)

    def _from_loader(self, context: RunContext, slicing: Slicing) -> BatchSource:
        given, users, seed, spared = self.data, UsersLoader(self.data), context.order_seed, _spared(context)
        accumulate = at_least(1, "accumulate", self.accumulate)
        if is_stream(given.dataset):
            batching = Batching(given.batch_size or 1, drop_last=given.drop_last)
            return StreamSource(
                given.dataset, batching, seed, slicing, users.collate, 0, spared, users, accumulate
            )
        sampler = Sampler(given, seed, spared, joins_ranks=not isinstance(slicing, Unshared))
        loader = _loader(context, given.dataset, users.collate, given.num_workers)
        loader.worker_init, loader.is_batched = given.worker_init_fn, sampler.is_batched
        return LoaderSource(users, sampler, loader, slicing, accumulate)

    def _require_defaults(self, circumstance: str) -> None:
        given = self.batching._asdict() | {"collate": self.collate, "workers": self.workers or None}
        if idle := [name for name, value in given.items() if value is not Batching._field_defaults.get(name)]:
            raise OnwardError(f"{idle[0]} has no effect {circumstance}.")


def _spared(context: RunContext) -> Spared:
    return context.tracked.objects.values() if context.seed.origin else None


def _loader(context: RunContext, dataset: Any, collate: Collate | None, workers: int) -> Loader:
    generators = OwnGenerators([dataset, collate], _spared(context))
    return Loader(dataset, collate, context.seed.value, workers, context.tracked.generator_marks, generators)
