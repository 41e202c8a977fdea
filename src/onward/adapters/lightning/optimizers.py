"""Shows the search for state which optimizers and schedulers a trainer has, since a hook may replace them."""

from types import SimpleNamespace
from typing import Any


class OptimizersInUse:
    """Mirrors the trainer's lists in `mirror`, whose changes are found and put back like a script's own."""

    def __init__(self, trainer: Any, config_class: type) -> None:
        self._strategy = trainer.strategy
        self._config_class = config_class
        self.mirror = SimpleNamespace(optimizers=[], schedulers=[])
        self.note()

    def note(self) -> None:
        """Call after the hooks, before the run may save."""
        if self._differs():
            self.mirror.optimizers = list(self._strategy.optimizers)
            self.mirror.schedulers = [dict(vars(each)) for each in self._strategy.lr_scheduler_configs]

    def put_back(self) -> None:
        """Call wherever the run may just have restored."""
        if self._differs():
            self._strategy.optimizers = list(self.mirror.optimizers)
            self._strategy.lr_scheduler_configs = [self._config_class(**c) for c in self.mirror.schedulers]

    def _differs(self) -> bool:
        ours = [*self.mirror.optimizers, *(each["scheduler"] for each in self.mirror.schedulers)]
        theirs = [
            *self._strategy.optimizers,
            *(each.scheduler for each in self._strategy.lr_scheduler_configs),
        ]
        return list(map(id, ours)) != list(map(id, theirs))
