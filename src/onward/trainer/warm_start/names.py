"""Tensor names: renaming them, taking wrappers out of them, and summing up many in a line."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

_SHOWN = 6
Shapes = Mapping[str, tuple[int, ...]]


def renamed(name: str, rules: Mapping[str, str]) -> tuple[str, str | None]:
    """The new name, and the pattern that gave it: the first that matches."""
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


def unwrapped(keys: Collection[str], rules: Mapping[str, str], wanted: Collection[str]) -> dict[str, str]:
    """Each key without what torch.compile and DDP add. A model may also call a part of its own "module",
    so that goes only where it has no siblings, and until the name is one that is `wanted`."""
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
            if renamed(plain[key], rules)[0] in wanted:
                break
    return plain


def rename_that_fits(unused: Shapes, fresh: Shapes) -> tuple[str, int] | None:
    """The change of prefix that would fill the most tensors, as a setting, and how many."""
    homes = defaultdict(list)
    for name, shape in fresh.items():
        for prefix, rest in _splits(name):
            homes[rest, shape].append(prefix)
    votes = Counter(
        (old, new)
        for name, shape in unused.items()
        for old, rest in _splits(name)
        for new in homes.get((rest, shape), ())
    )
    if not votes:
        return None
    old, new = max(votes, key=lambda pair: (votes[pair], -len("".join(pair))))
    return f'rename: {{"{old}*": "{new}*"}}', votes[old, new]


def summary(names: Iterable[str], among: Iterable[str]) -> str:
    """A module stands for its tensors where all of them are meant."""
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
