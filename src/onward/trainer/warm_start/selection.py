"""Decides which tensor of a source goes to which of the model, from names and shapes alone."""

from collections.abc import Collection, Iterable, Mapping

from torch import Tensor

from onward.errors import OnwardError
from onward.trainer.patterns import matching
from onward.trainer.warm_start.contents import Contents
from onward.trainer.warm_start.names import listed, rename_that_fits, renamed, summary, unwrapped
from onward.trainer.warm_start.settings import InitSettings


class Selection:
    """`only`, `skip` and the left side of `rename` all speak of the source's names."""

    def __init__(self, source: InitSettings, contents: Contents, targets: Mapping[str, Tensor]) -> None:
        self.source = source
        self.contents = contents
        self._targets = targets
        plain = unwrapped(contents.weights, source.rename, targets)
        self.weights = {plain[key]: weight for key, weight in contents.weights.items()}
        chosen = self._matching("only", source.only) if source.only else set(self.weights)
        chosen -= self._matching("skip", source.skip)
        self._matching("rename", source.rename)
        renames = {key: renamed(key, source.rename) for key in self.weights if key in chosen}

        self.taken = {key: name for key, (name, _) in renames.items() if name in targets}
        """The model's name for each of the source's."""
        self.skipped = [key for key in self.weights if key not in chosen]
        self.unused = [key for key in renames if key not in self.taken]
        if not self.taken:
            raise OnwardError(
                f"{contents.label} fills no tensor of the model.\n\n"
                f"  it offers      {summary((name for name, _ in renames.values()), ()) or 'nothing'}\n"
                f"  the model has  {summary(targets, ())}\n\n"
                + (self.hint(targets) or "Check init.from, init.only and init.skip, or set init.rename.")
            )
        effective = {renames[key][1] for key in self.taken}
        if idle := [pattern for pattern in source.rename if pattern not in effective]:
            raise OnwardError(
                f"init.rename turns {idle[0]!r} into {source.rename[idle[0]]!r}, and that fills no tensor of "
                f"the model, which has {summary(targets, ())}. "
                + (self.hint(targets.keys() - self.taken.values()) or "Correct it, or leave it out.")
            )
        self._require_fit()

    def hint(self, fresh: Collection[str]) -> str | None:
        found = rename_that_fits(
            {key: self.weights[key].shape for key in self.unused},
            {name: tuple(target.shape) for name, target in self._targets.items() if name in fresh},
        )
        return f"In init, `{found[0]}` would fill {found[1]} more." if found else None

    def _matching(self, setting: str, patterns: Iterable[str]) -> set[str]:
        try:
            return matching(f"init.{setting}", patterns, self.weights)
        except OnwardError as error:
            raise OnwardError(f"{error}\nIt is matched against the names in {self.contents.label}.") from None

    def _require_fit(self) -> None:
        misfits = {
            key: f"{key}: {list(self.weights[key].shape)} there, {list(self._targets[name].shape)} in "
            + (name if name != key else "the model")
            for key, name in self.taken.items()
            if self.weights[key].shape != self._targets[name].shape
        }
        if misfits:
            rows = listed(misfits.values(), "\n  ")
            raise OnwardError(
                f"{self.contents.label} does not fit the model.\n\n  {rows}\n\nBuild the model with those "
                f"shapes, or leave these fresh by adding them to init.skip: {summary(misfits, self.weights)}."
            )
