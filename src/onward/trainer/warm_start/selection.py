"""Decides which tensor of a source goes to which of the model, from names and shapes alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from onward.checkpoint.codec.modules import PlainNames
from onward.errors import OnwardError
from onward.trainer.patterns import matching
from onward.trainer.warm_start.contents import Contents
from onward.trainer.warm_start.settings import InitSettings

_SHOWN = 6
Shapes = Mapping[str, tuple[int, ...]]


def targets_in(state_dict: Mapping[str, Any], plain: PlainNames) -> dict[str, Tensor]:
    """Return the tensors of a model's state dict, by their names without wrappers."""
    return {plain(key): value for key, value in state_dict.items() if isinstance(value, Tensor)}


_UNDER_LORA = ".base_layer."


class Selection:
    """Pairs a source's tensors with the model's.

    `only`, `skip` and the left side of `rename` all use the source's names.
    """

    def __init__(self, source: InitSettings, contents: Contents, targets: Mapping[str, Tensor]) -> None:
        self.source = source
        self.contents = contents
        self._shapes = {name: target.shape for name, target in targets.items()}  # holding no weight alive
        plain = _unwrapped(contents.weights, source.rename, targets)
        self.weights = {plain[key]: weight for key, weight in contents.weights.items()}
        chosen = self._matching("only", source.only) if source.only else set(self.weights)
        chosen -= self._matching("skip", source.skip)
        self._matching("rename", source.rename)
        renames = {key: _renamed(key, source.rename) for key in self.weights if key in chosen}

        self.taken = {key: name for key, (name, _) in renames.items() if name in targets}
        """The model's name for each of the source's."""
        self.skipped = [key for key in self.weights if key not in chosen]
        self.unused = [key for key in renames if key not in self.taken]
        layers = {name.replace(_UNDER_LORA, "."): name for name in targets.keys() - self.taken.values()}
        if lost := [key for key in self.unused if renames[key][0].replace(_UNDER_LORA, ".") in layers]:
            raise OnwardError(
                f"Only one of {contents.label} and the model has a LoRA adapter, so {lost[0]} and its like "
                "would be left out. Export the source (with --merge if it has the adapter) and give that as "
                "the pretrained model, or match the names with init.rename."
            )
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
        found = _rename_that_fits(
            {key: self.weights[key].shape for key in self.unused},
            {name: tuple(shape) for name, shape in self._shapes.items() if name in fresh},
        )
        return f"In init, `{found[0]}` would fill {found[1]} more." if found else None

    def _matching(self, setting: str, patterns: Iterable[str]) -> set[str]:
        try:
            return matching(f"init.{setting}", patterns, self.weights)
        except OnwardError as error:
            raise OnwardError(f"{error}\nIt is matched against the names in {self.contents.label}.") from None

    def _require_fit(self) -> None:
        misfits = {
            key: f"{key}: {list(self.weights[key].shape)} there, {list(self._shapes[name])} in "
            + (name if name != key else "the model")
            for key, name in self.taken.items()
            if self.weights[key].shape != self._shapes[name]
        }
        if misfits:
            rows = listed(misfits.values(), "\n  ")
            raise OnwardError(
                f"{self.contents.label} does not fit the model.\n\n  {rows}\n\nBuild the model with those "
                f"shapes, or leave these fresh by adding them to init.skip: {summary(misfits, self.weights)}."
            )


def _renamed(name: str, rules: Mapping[str, str]) -> tuple[str, str | None]:
    """Return the new name, and the pattern that gave it: the first that matches."""
    for pattern, replacement in rules.items():
        expression = re.sub(r"\[!?+.[^]]*]|.", _as_expression, pattern)
        if match := re.fullmatch(expression + "()", name) or re.fullmatch(expression + r"(\..*)", name):
            pieces = zip(replacement.split("*"), match.groups(), strict=True)
            return "".join(fixed + kept for fixed, kept in pieces).lstrip("."), pattern
    return name, None


def _as_expression(token: re.Match[str]) -> str:
    if len(text := token[0]) > 1:
        members = re.escape(text[1:-1].removeprefix("!")).replace(r"\-", "-")
        return f"[{'^' * text.startswith('[!')}{members}]"
    return {"*": "(.*)", "?": "."}.get(text, re.escape(text))


def _unwrapped(keys: Collection[str], rules: Mapping[str, str], wanted: Collection[str]) -> dict[str, str]:
    """Strip what torch.compile and DDP add to the keys.

    A model may also call a part of its own "module", so that goes only where it has no siblings, and until
    the name is one that is `wanted`.
    """
    split = {key: [part for part in key.split(".") if part != "_orig_mod"] for key in keys}
    children = defaultdict(set)
    for parts in split.values():
        for depth, part in enumerate(parts):
            children[tuple(parts[:depth])].add(part)
    plain = {}
    for key, parts in split.items():
        wrappers = [depth for depth in range(len(parts) - 1) if children[tuple(parts[:depth])] == {"module"}]
        for count in range(len(wrappers) + 1):
            plain[key] = ".".join(part for depth, part in enumerate(parts) if depth not in wrappers[:count])
            if _renamed(plain[key], rules)[0] in wanted:
                break
    return plain


def _rename_that_fits(unused: Shapes, fresh: Shapes) -> tuple[str, int] | None:
    """Find the change of prefix that would fill the most tensors. Return it as a setting, and how many."""
    prefixes = defaultdict(list)
    for name, shape in fresh.items():
        for prefix, rest in _splits(name):
            prefixes[rest, shape].append(prefix)
    votes = Counter(
        (old, new)
        for name, shape in unused.items()
        for old, rest in _splits(name)
        for new in prefixes.get((rest, shape), ())
    )
    if not votes:
        return None
    old, new = max(votes, key=lambda pair: (votes[pair], -len("".join(pair))))
    return f'rename: {{"{old}*": "{new}*"}}', votes[old, new]


def summary(names: Iterable[str], among: Iterable[str]) -> str:
    """List tensor names briefly, with a module in place of its tensors where all of them are meant."""
    meant = dict.fromkeys(names)
    mixed = {prefix for name in among if name not in meant for prefix, _ in _splits(name)} | {""}
    modules = (next((f"{p}*" for p, _ in _splits(name) if p not in mixed), name) for name in meant)
    return listed(dict.fromkeys(modules))


def listed(items: Collection[str], joint: str = ", ") -> str:
    more = [f"and {len(items) - _SHOWN} more"] if len(items) > _SHOWN else []
    return joint.join([*list(items)[:_SHOWN], *more])


def _splits(name: str) -> Iterator[tuple[str, str]]:
    for cut in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
        yield name[:cut], name[cut:]
