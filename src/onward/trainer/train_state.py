"""Builds the data, the model and the optimizers from the settings. Nothing is written yet."""

import math
from functools import cache
from itertools import islice
from typing import Any

import torch
from torch import nn

from onward import seeds
from onward.checkpoint.division import contents
from onward.checkpoint.identity import DATA_CONTENTS, VALIDATION_CONTENTS
from onward.checkpoint.layout import ASSETS, CONFIG
from onward.checkpoint.manifest import Manifest
from onward.checkpoint.reading import readable, saved_steps
from onward.data.contents import digest_of
from onward.data.loading import Loader, Request, one_thread
from onward.data.own_generators import OwnGenerators, Spared
from onward.data.plan import Batching, Plan, Position, size_of
from onward.data.streams import Cursor, is_stream
from onward.distributed.group import Group
from onward.distributed.sharded.building import keeping_parts, on_meta
from onward.errors import OnwardError
from onward.metrics.progress import say
from onward.run.hub_kernels import drop_hub_kernels
from onward.run.kill_plan import where_to_run
from onward.run.stream_source import stream_batch_size
from onward.storage.folder import open_folder
from onward.trainer.blocks import compile_model, recompute_activations
from onward.trainer.callbacks.averaging import MovingAverage
from onward.trainer.config.train_config import TrainConfig
from onward.trainer.config.trees import to_yaml
from onward.trainer.devices import choose_device, fastest_precision, to_device
from onward.trainer.objective import Objective
from onward.trainer.optim.groups import optimizer_groups_of
from onward.trainer.optim.schedules import Span, Stretch
from onward.trainer.phases import Freezer, Phases
from onward.trainer.sharding import Root, shard_blocks
from onward.trainer.task import Task, exported_files, refuse_data_faults
from onward.trainer.warm_start.loading import WarmStart, warm_start

TOKENS = "tokens"
"""The key in `run.state` of how many have been trained on."""


class TrainState:
    """Holds what a task trains: its data, its model, the optimizers and the weight average."""

    def __init__(self, group: Group, train_config: TrainConfig) -> None:
        self._group = group
        self._train_config = train_config
        self._task, self._settings = task, settings = train_config.task, train_config.settings
        device = choose_device(settings.device, settings.deterministic, group.size)
        self.is_new = self._recall_the_first_start(device)
        self.phases = Phases(settings.phases, task)
        splits = {split: data_of(task, split, settings.seed) for split in ("train", "valid", "test")}
        self.data = {split: data for split, data in splits.items() if data is not None}
        if self.is_new:
            refuse_data_faults(task)
        self.lengths, self.plan = self._plan()
        self.training_data = self.data["train"]
        if self.plan:
            self.training_data = self.phases.training_data(
                self.data["train"], lambda changed: data_of(changed, "train", settings.seed)
            )
        elif any(self.phases.changes):
            say("A stream is built once, so the phases' task settings reach only loss() and collate().")

        if settings.parallel == "fsdp":
            self._build_sharded(device)
        else:
            self._prepare(self._new_model(), device, device)
        model = self.model

        self.last_step = cache(self._last_step)  # under max_tokens, it has to plan every epoch
        self.optimizer_groups = optimizer_groups_of(model, settings)
        self.plan_schedules(self.last_step(Position()))  # already here, to refuse a mistake
        if self.start:
            self.start.give_state(model, [each.optimizer for each in self.optimizer_groups])
        self.average = MovingAverage(model, settings.ema, self.freezer.ever_trained) if settings.ema else None

    def _new_model(self) -> nn.Module:
        task = self._task
        seeds.seed_globals(self._settings.seed, "model")
        if not isinstance(model := task.model(), nn.Module):
            raise OnwardError("A task's model() must return an nn.Module. Put several in an nn.ModuleDict.")
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise OnwardError(f"{type(task).__name__}.model() has no parameter that can be trained.")
        return model

    def _prepare(self, model: nn.Module, device: torch.device, held_on: torch.device | None) -> None:
        """Give the model its first weights, and apply the settings that change how it computes."""
        settings = self._settings
        drop_hub_kernels([model])
        self.model = model.train() if held_on is None else model.to(held_on).train()
        self.objective = Objective(self._task, model, device, settings.precision)
        self.start = self._first_weights(held_on or torch.device("cpu"))
        self.freezer = Freezer(model, settings.freeze, self.phases)
        self.freezer.apply(0)
        if settings.activation_checkpointing:
            recompute_activations(model)
        if settings.compile:
            compile_model(model, by_block=settings.parallel == "fsdp")

    def _build_sharded(self, device: torch.device) -> None:
        """Build on `meta` where a checkpoint will fill the weights, and else keep a part of each."""
        attributes, model = dict(vars(self._task)), None
        if not self.is_new:
            seeds.seed_globals(self._settings.seed, "model")
            model = on_meta(self._task.model)
            if not all(self._group.share("the model", model is not None)):
                model = None
                vars(self._task).clear()  # of whatever it has kept from that build
                vars(self._task).update(attributes)
        with keeping_parts(self._group) as handing_over:
            if model is None:
                model = self._new_model()
                if any(parameter.is_meta for parameter in model.parameters()):
                    raise OnwardError(
                        f"{type(self._task).__name__}.model() has parameters on `meta`. Build it anew on the "
                        "CPU at each call. Under parallel=fsdp, each process then keeps only its part."
                    )
            self._prepare(model, device, None)
            self.objective.root = root = Root(model)
            shard_blocks(root, model, self._group, device, self._settings.precision, handing_over)

    def _last_step(self, position: Position) -> int | None:
        """None for a stream that is read by epochs."""
        settings = self._settings
        return self.plan.last_step(position, settings.epochs, settings.steps) if self.plan else settings.steps

    def plan_schedules(self, total: int | None) -> None:
        for each in self.optimizer_groups:
            each.plan(total or 0, self._measure)

    def first_position(self) -> Position:
        step = self.start.step if self.start else 0
        if (last := self.last_step(Position())) is not None and step > last:
            raise OnwardError(
                f"init.state starts at step {step}, and the run would end at {last}. Give the whole length, "
                "including what the source has done."
            )
        in_stream = Position(step, examples=step * (self._settings.batch_size or 0))
        return self.plan.position_at(step) if self.plan else in_stream

    def rebuild_weights(self) -> None:
        """Back to how they were built, which is what a checkpoint counts on for those that it leaves out."""
        seeds.seed_globals(self._settings.seed, "model")
        fresh = self._task.model()
        if self._settings.init:
            warm_start(fresh, self._settings.init)
        self.model.load_state_dict(fresh.state_dict())

    def contents(self) -> dict[str, str]:
        """Digest the data as it was built, for the run's identity."""
        if self._began_in_format_1:
            return {}
        splits = {DATA_CONTENTS: self.data["train"], VALIDATION_CONTENTS: self.data.get("valid")}
        return {key: digest for key, data in splits.items() if (digest := digest_of(data))}

    def files(self) -> dict[str, bytes]:
        """What the run folder holds beside its checkpoints and logs."""
        files = {f"{ASSETS}/{name}": content for name, content in exported_files(self._task).items()}
        return files | {CONFIG: to_yaml(self._train_config.config()).encode()}

    def _recall_the_first_start(self, device: torch.device) -> bool:
        """Before the data is prepared, because a mean over it depends on the thread count too."""
        settings = self._settings

        def choices() -> tuple[bool, bool, int, int, Any]:
            folder = open_folder(where_to_run(settings.dir))
            earlier = newest.manifest.identity if (newest := next(readable(folder), None)) else {}
            slices = earlier.get("slices", self._group.size)
            threads = earlier.get("threads", torch.get_num_threads())
            return (
                not saved_steps(folder),
                bool(newest and not newest.manifest.seed_origin and earlier["seed"] == settings.seed),
                slices,
                threads,
                earlier.get("precision") or fastest_precision(device),
            )

        is_new, is_old, slices, threads, precision = self._group.on_rank_zero("the start", choices)
        self._began_in_format_1 = is_old
        self.spared_generators: Spared = None if is_old else ()
        settings.slices, settings.threads = settings.slices or slices, settings.threads or threads
        settings.precision = precision if settings.precision == "auto" else settings.precision
        torch.set_num_threads(settings.threads)
        return is_new

    def _plan(self) -> tuple[Any, Plan | None]:
        """The training examples' lengths, and their plan. A stream has neither."""
        settings, data = self._settings, self.data["train"]
        lengths = None if is_stream(data) else self._task.lengths(data)
        batching = Batching(
            settings.batch_size, settings.max_tokens, lengths=lengths, epoch_size=settings.epoch_size
        )
        if not is_stream(data):
            return lengths, Plan(data, batching, settings.seed)
        stream_batch_size(batching)
        if settings.steps is None and settings.depends_on_length:
            raise OnwardError("The schedule needs the run's length, which a stream does not tell. Set steps.")
        return None, None

    def _measure(self, stretch: Stretch) -> Span:
        if stretch.unit == "epoch" and not self.plan:
            raise OnwardError("The schedule counts epochs, whose length a stream does not tell. Give steps.")
        per_unit = self.plan.epoch_size if self.plan and stretch.unit == "epoch" else 1
        examples = math.ceil(round(stretch.amount * per_unit, 6))
        if self.plan:
            return Span(self.plan.steps_to_see(examples), examples)
        return Span(-(-examples // (self._settings.batch_size or 1)), examples)

    def _first_weights(self, device: torch.device) -> WarmStart | None:
        """In one order: the run's own checkpoint, which is restored later; else `init`; else fresh ones."""
        settings = self._settings
        self.initialized: set[nn.Parameter] = set()
        """What `Task.initialize` has set, which is not called again at a restart."""
        if self.is_new and type(self._task).initialize is not Task.initialize:
            watched = self.model.parameters() if settings.checkpoint.leave_out_frozen else ()
            built = {p: contents(p.detach()) for p in watched if not nn.parameter.is_lazy(p)}
            batch = to_device(self._first_batch(), device)
            seeds.seed_globals(settings.seed, "initialize")
            with torch.no_grad():
                self._task.initialize(self.model, batch)
            self.initialized = {
                p for p in self.model.parameters() if p in built and contents(p.detach()) != built[p]
            }
        if not settings.init:
            return None
        if self.is_new:
            return warm_start(self.model, settings.init, self._task)
        if settings.checkpoint.leave_out_frozen:  # what the checkpoint leaves out came from there
            warm_start(self.model, settings.init)
        return None

    def _first_batch(self) -> Any:
        seed = self._settings.seed
        if self.plan:
            rows, (first,) = self.training_data, islice(self.plan.steps(Position(), None), 1)
            examples = first.examples
        else:
            with one_thread():  # from a stream of its own, which leaves the run's unread
                cursor = Cursor(data_of(self._task, "train", seed))
                cursor.seed_own_generators(self.spared_generators)
                rows = cursor.read(0, 0, self._settings.batch_size or 1)
            examples = list(range(len(rows)))
        request = Request("load to initialize", 0, seeds.Moment(0, 0), {0: examples})
        collate = self.phases.around(self.objective.collate)
        generators = OwnGenerators([rows, collate], self.spared_generators)
        (slices,) = Loader(rows, collate, seed, 0, generators=generators).load([request])
        self.phases.leave()
        return slices[0]


def data_of(task: Task, split: str, seed: int) -> Any:
    # One key for all splits, so that a random split made in each call agrees with itself.
    seeds.seed_globals(seed, "data")
    data = task.data(split)
    if (data is not None or split == "train") and not is_stream(data):
        size_of(data, f"The {split} data")
    return data


def newest_manifest(location: str) -> Manifest | None:
    newest = next(readable(open_folder(where_to_run(location))), None)
    return newest.manifest if newest else None
