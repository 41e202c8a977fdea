"""Joins one call of `trainer.train()` to a `Run`.

The Trainer always starts as if for the first time. The run opens as the first epoch is about to begin, and
restores over that start. It has one loop, whose steps are the Trainer's optimizer steps. Logging, evaluation,
the Trainer's saves and the turn of an epoch all belong to the step before them.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import transformers
from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard
from torch.utils.data import DataLoader, IterableDataset

import onward
from onward.adapters.huggingface import private, takeover
from onward.adapters.huggingface.rows import Rows
from onward.adapters.huggingface.state import Arguments, Progress, Searched, not_searched
from onward.toolkit import is_drill, say, start_at

Method = Callable[..., Any]


class Training:
    """Stands in for some of a Trainer's methods. Each stand-in gets the method that it replaces first."""

    _run: onward.Run
    _steps: Iterator[list[Any]]

    def __init__(
        self, trainer: Any, dir: str | os.PathLike[str], options: Mapping[str, Any], asked: takeover.Asked
    ) -> None:
        self._trainer = trainer
        self._dir = dir
        self._options = {"seed": trainer.args.seed, "leave_out_frozen": "after_first", **options}
        self._asked = asked
        self._progress = Progress(trainer)
        self._rows = Rows()
        self._held = ExitStack()
        self._is_open = False
        self._epoch = -1  # of the Trainer's loop, which also passes through those that are done
        self._fetched: list[Any] | None = None  # a step that the Trainer has not taken yet

    @contextmanager
    def hooked(self) -> Iterator[None]:
        trainer, handler = self._trainer, self._trainer.callback_handler
        stand_ins: list[tuple[Any, str, Method]] = [
            (handler, "on_epoch_begin", self._on_epoch_begin),
            (handler, "on_log", self._on_log),
            (trainer, "get_batch_samples", self._get_batch_samples),
            (trainer, "get_resumed_dataloader", lambda _method, loader, *_: loader),
            (trainer, private.LOAD_GENERATORS, lambda *_: None),
            (trainer, private.RUN_EPOCH, self._run_epoch),
            (trainer, private.AFTER_STEP, self._after_step),
            (trainer, private.SAVE, self._save),
            (trainer, private.FINALIZE, self._finalize),
        ]
        trainer.args.ignore_data_skip = False  # skipping costs nothing here
        trainer.args.dataloader_persistent_workers = False  # whose generators no checkpoint holds
        transformers.set_seed(trainer.args.seed)  # the sampler takes its seed from torch's
        with self._held:
            for owner, name, stand_in in stand_ins:
                self._held.enter_context(_replaced(owner, name, stand_in))
            yield

    def _open(self, loader: Any, batches_per_epoch: int) -> None:
        """Restore or take over, and fetch the first step, with which the found state comes back."""
        trainer, progress, args = self._trainer, self._progress, self._trainer.args
        tracked = {"model": trainer.model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        tracked |= {"args": Arguments(trainer), "progress": progress, "hf": Searched(trainer)}
        if taken := sorted(self._options.keys() & {*tracked, "rows"}):
            raise onward.OnwardError(
                f"onward.attach() tracks `{taken[0]}` by itself. Leave that keyword out."
            )
        self._run = run = self._held.enter_context(
            onward.Run(self._dir, **tracked, rows=self._rows, **self._options)
        )
        self._is_open = True
        run.ignore(*not_searched(trainer))
        loader, size = _undispatched(loader, args), args.gradient_accumulation_steps
        if progress.is_restored and self._asked not in (None, True, False):
            say(f"{run.dir} has checkpoints of its own, so {self._asked} is not read.")
        folder = None if progress.is_restored else takeover.choose(trainer, self._asked)
        if is_drill():  # whose two series must not see, or rotate away, the user's checkpoints
            progress.move_output(os.path.join(run.dir, "output"))
        if folder:
            takeover.take_over(trainer, folder, progress)
            step = trainer.state.global_step
            say(f"{run.dir}: taking over from {folder}, this once. From step {step} on, resumes are exact.")
            self._rows.waiting.clear()
            if not isinstance(loader.dataset, IterableDataset):
                start_at(run, step, *divmod(step, -(-batches_per_epoch // size)))
                progress.epoch, progress.batches = run.epoch, run.batch_index * size
        self._rows.write(run)
        self._steps = run.batches(loader, steps=trainer.state.max_steps, accumulate=size)
        self._fetched = next(self._steps, None)
        while self._fetched and run.step < trainer.state.global_step:  # a stream that was taken over
            progress.batches = (run.batch_index + 1) * size
            progress.epoch, self._fetched = run.epoch, next(self._steps, None)
        takeover.catch_up_callbacks(trainer, progress)
        trainer.control.should_training_stop |= self._fetched is None

    def _on_epoch_begin(self, method: Method, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        self._epoch += 1
        if self._is_open and self._epoch <= self._progress.epoch:
            return control
        self._progress.epoch, self._progress.batches = self._epoch, 0
        return method(args, state, control, **kwargs)

    def _run_epoch(self, method: Method, **arguments: Any) -> None:
        trainer, progress, length = self._trainer, self._progress, arguments["steps_in_epoch"]
        if arguments["resume_from_checkpoint"] is not None:
            raise onward.OnwardError(
                f"{type(trainer).__name__}.train() chooses a checkpoint by itself. Give it to the attached "
                "train() as resume_from_checkpoint, or leave it out."
            )
        if not self._is_open:
            self._open(arguments["train_dataloader"], length)
            if self._fetched is None:
                return
        if self._epoch < progress.epoch or progress.batches >= length:
            return
        private.run_rest_of_epoch(method, arguments, progress.batches)
        control = trainer.control
        if control.should_epoch_stop and not control.should_training_stop and progress.batches < length:
            raise onward.OnwardError(
                "A callback has set should_epoch_stop, and an attached Trainer cannot leave out the rest of "
                "an epoch. Shorten the data set or the sampler in its place."
            )

    def _get_batch_samples(self, method: Method, _batches: Any, _count: int, device: Any) -> Any:
        self._fetched = self._fetched or next(self._steps, None)
        batches = []
        # The end of a stream shows only once the first step of its next pass has been fetched.
        if self._fetched and self._run.epoch <= self._epoch:
            batches, self._fetched = self._fetched, None
        self._progress.batches += len(batches)
        return method(iter(batches), len(batches), device)

    def _after_step(
        self, method: Method, loss: Any, norm: Any, *args: Any, learning_rate: Any = None, **kwargs: Any
    ) -> None:
        """Supply the last step's numbers to the end of an epoch that a restart has come just before."""
        if learning_rate is not None:
            self._progress.last_update = norm, learning_rate
        norm, learning_rate = self._progress.last_update
        method(loss, norm, *args, learning_rate=learning_rate, **kwargs)

    def _on_log(self, method: Method, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> Any:
        self._rows.add(logs)
        return method(args, state, control, logs, **kwargs)

    def _save(self, method: Method, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        takeover.mark(trainer)
        method(*args, **kwargs)
        if (
            trainer.args.load_best_model_at_end
            and trainer.state.best_global_step == trainer.state.global_step
        ):
            self._run.keep("best")

    def _finalize(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        if not self._is_open:  # there were no epochs
            return method(*args, **kwargs)
        trainer, run = self._trainer, self._run
        if trainer.state.global_step < trainer.state.max_steps:
            run.finish()
        # The last checkpoint must not hold the flag, or a run that is made longer would stop at once.
        trainer.control.should_training_stop = False
        next(self._steps, None)
        trainer.control.should_training_stop = True
        best = trainer.state.best_model_checkpoint
        if best and not os.path.isdir(best):  # as on another machine, to which only the run has come
            trainer.state.best_model_checkpoint = None
            if trainer.args.load_best_model_at_end:
                say(f"{best} is gone, so the best weights are loaded from {run.dir}.")
                run.load("best")
        output = method(*args, **kwargs)
        self._rows.write(run)
        return output


def _undispatched(loader: Any, args: Any) -> Any:
    """Give each process its share of a stream. Accelerate would have rank 0 read for all, and read ahead."""
    if type(loader) is not DataLoaderDispatcher:
        return loader
    stream, size = loader.dataset, loader.batch_size
    if args.world_size > 1:
        is_split = loader.split_batches
        stream = IterableDatasetShard(
            stream, size, loader.drop_last, args.world_size, args.process_index, is_split
        )
        size //= args.world_size if is_split else 1
    return DataLoader(stream, size, collate_fn=loader.collate_fn, drop_last=loader.drop_last)


@contextmanager
def _replaced(owner: Any, name: str, stand_in: Method) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, partial(stand_in, getattr(owner, name)))
    try:
        yield
    finally:
        delattr(owner, name)
        if own:
            setattr(owner, name, own)
