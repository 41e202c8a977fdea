"""Walks all that the loop can reach, as the loop begins. Each object gets one node, and a path from a root.

A root is a scope of variables, the tracked objects, or the loop's data. A path stays good after a restart.
"""

import array
from collections import Counter, deque
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from onward.checkpoint.codec.instances import Classes, attributes_of, name_of
from onward.checkpoint.codec.objects import generator_state
from onward.checkpoint.discovery import interpreter, nodes
from onward.checkpoint.discovery.kinds import ATOMS, is_iterator, is_passed_over
from onward.checkpoint.discovery.nodes import ABSENT, Node, Path, Scope, Slots
from onward.checkpoint.users_code import is_users_code, is_users_module

TRACKED, DATA = "tracked", "data"
_MOST_NODES = 50_000
_MOST_ENTERED, _MOST_ROWS = 2048, 64  # items to look into: tensors and objects, and containers of a data set
_MODULE_INSIDES = ("_parameters", "_buffers", "_modules")
_MODULE_PLUMBING = frozenset(vars(nn.Module())) - {
    *_MODULE_INSIDES,
    *("training", "_forward_hooks", "_forward_pre_hooks", "_non_persistent_buffers_set"),
} | {"_compiled_call_impl", "_flat_weights", "_flat_weight_refs"}
_OPTIMIZER_PLUMBING = {
    "step",
    "add_param_group",
    "found_inf",
    "_opt_called",
    "_warned_capturable_if_run_uncaptured",
}
_CODE = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType, partial, property, classmethod)
_WRAPPERS = ("torch.nn.parallel", "torch._dynamo", "torch.distributed")


class Graph:
    """Holds the nodes of all that the loop could reach when it began."""

    def __init__(
        self, named: Mapping[str, Any], classes: Classes, owned: Collection[Any], sees_stack: bool
    ) -> None:
        """`owned` are the objects whose state is stored elsewhere, whole."""
        self.nodes: dict[int, Node] = {}
        self.roots: dict[str, Node] = {}
        self.codes: dict[CodeType, None] = {}
        """The user's code that the loop can run."""
        self.renamed: dict[Path, str] = {}
        """The present names of a checkpoint's scopes and variables, where those have changed."""
        self._named = {id(value) for value in named.values()}
        self._owned = {id(value) for value in owned}
        self._classes = classes
        self._sees_stack = sees_stack
        self._waiting: deque[tuple[Node, Any, Any]] = deque()
        self.add_root(TRACKED, named)

    def add_root(self, name: str, members: Mapping[str, Any]) -> None:
        root = self.roots[name] = Node(None, dict(members))
        root.path = (name,)
        self._enter(root)
        self._walk()

    def add_variables(self) -> None:
        """Add what the user's frames may read from here on."""
        with self.stack(may_leave=True) as scopes:
            for scope in scopes:
                self._add_names(scope, scope.live)
            self._walk()

    @contextmanager
    def stack(self, may_leave: bool) -> Iterator[list[Scope]]:
        """Connect the scopes to the frames now on the stack, and work out which variables are live."""
        seen = Counter[str]()
        for scope in self.scopes():
            scope.live = set(scope.read_by_functions)
        frames = interpreter.stack() if self._sees_stack else []
        frames = [each for each in frames if is_users_code(each.f_code, each.f_globals)]
        for frame in frames:
            code, module = frame.f_code, self._scope_of(frame.f_globals)
            live = interpreter.live_variables(code, frame.f_lasti, may_leave or frame is not frames[-1])
            self.codes[code] = None
            if not interpreter.is_function(frame):
                scope = self._scope_of(frame.f_locals)
                scope.live, scope.place = scope.live | live, (code, frame.f_lasti)
                continue
            seen[code.co_qualname] += 1
            scope = self._scope(f"function {code.co_qualname} {seen[code.co_qualname]}", {})
            scope.value, scope.frame, scope.place = (
                interpreter.variables_of(frame),
                frame,
                (code, frame.f_lasti),
            )
            scope.live = set(live) & {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
            module.live |= interpreter.globals_read(code)
        frames = frame = None  # type: ignore[assignment]
        try:
            yield self.scopes()
        finally:
            for scope in self.scopes():
                if scope.frame:  # which would keep the loop alive, and hide a `break`
                    scope.value, scope.frame = {}, None

    def scopes(self) -> list[Scope]:
        return [root for root in self.roots.values() if isinstance(root, Scope)]

    def resolve(self, path: Path) -> Node:
        """Find the node at a path, or raise `LookupError`."""
        path = self.present(path)
        node = self.roots[str(path[0])]
        for key in path[1:]:
            node = self.nodes[id(node.first[key])]
        return node

    def present(self, path: Path) -> Path:
        """Spell a stored path with today's names."""
        return (*(self.renamed.get(path[: at + 1], key) for at, key in enumerate(path[:2])), *path[2:])

    def is_in_named_module(self, node: Node) -> bool:
        return bool(
            node.unit and isinstance(node.unit.value, nn.Module) and id(node.unit.value) in self._named
        )

    def _scope(self, name: str, namespace: Any) -> Scope:
        if name not in self.roots:
            self.roots[name] = Scope(namespace)
            self.roots[name].path = (name,)
        return self.roots[name]  # type: ignore[return-value]

    def _scope_of(self, namespace: dict[str, Any]) -> Scope:
        name = f"module {namespace.get('__name__')}"
        while (scope := self._scope(name, namespace)).value is not namespace:
            name += "'"
        return scope

    def _add_names(self, scope: Scope, names: Collection[str]) -> None:
        for name in sorted(name for name in names if name not in scope.first and not name.startswith("__")):
            scope.first[name] = value = scope.value.get(name, ABSENT)
            self._waiting.append((scope, name, value))

    def _share_globals(self, namespace: dict[str, Any], names: Collection[str]) -> None:
        scope = self._scope_of(namespace)
        scope.read_by_functions.update(names)
        self._add_names(scope, names)

    def _enter(self, node: Node) -> None:
        skipped = node.skipped if isinstance(node, Slots) else ()
        self._waiting += (
            (node, key, value)
            for key, value in node.first.items()
            if not isinstance(value, ATOMS) and (key not in skipped or isinstance(value, Tensor))
        )

    def _walk(self) -> None:
        while self._waiting and len(self.nodes) < _MOST_NODES:
            parent, key, value = self._waiting.popleft()
            if value is ABSENT or id(value) in self.nodes:
                continue
            with suppress(
                Exception
            ):  # a proxy, or an object that is half built: looking must not fail the script
                if (node := self._node_for(value, parent, key)) is None:
                    continue
                node.parent, node.path, node.label = parent, (*parent.path, key), label_of(parent, key)
                node.unit = parent.unit or (node if isinstance(value, nn.Module | Optimizer) else None)
                if id(value) in self._named and isinstance(value, nn.Module):
                    node.unit = node
                self.nodes[id(value)] = node
                self._enter(node)
        self._waiting.clear()

    def _node_for(self, value: Any, parent: Node, key: Any) -> Node | None:
        if isinstance(value, ATOMS):
            return None
        if id(value) in self._owned:
            return Node(value)
        if isinstance(value, _CODE) or (callable(value) and "__wrapped__" in attributes_of(value)):
            return self._node_for_code(value)
        if is_passed_over(value):
            return None
        if isinstance(value, Tensor):
            if nn.parameter.is_lazy(value):
                return Node(value)
            is_weight = self.is_in_named_module(parent) and (
                parent.path[-1] == "_parameters" or (isinstance(parent, Slots) and key in parent.skipped)
            )
            return nodes.Weight(value) if is_weight else nodes.Values(value)
        if isinstance(value, np.ndarray | bytearray | array.array):
            is_fixed = isinstance(value, np.ndarray) and (
                isinstance(value, np.memmap) or value.dtype.hasobject
            )
            return Node(value) if is_fixed else nodes.Values(value)
        if state := generator_state(value):
            return nodes.Generator(value, state)
        if isinstance(value, dict | list | deque | set | tuple | frozenset):
            return self._node_for_container(value, parent, key)
        if is_iterator(value) or not (hasattr(type(value), "__slots__") or type(value).__dictoffset__):
            return nodes.Hidden(value)
        self._add_class(type(value))
        if isinstance(value, Optimizer) and id(value) in self._named:
            return nodes.OptimizerSlots(value, self._skipped_in(value, parent), self._is_loose)
        return Slots(value, self._skipped_in(value, parent))

    def _is_loose(self, parameter: Tensor) -> bool:
        return type(self.nodes.get(id(parameter))) is nodes.Values

    def _node_for_code(self, value: Any) -> Node | None:
        if isinstance(value, ModuleType) and is_users_module(value.__name__):
            self._share_globals(vars(value), list(vars(value)))
        elif isinstance(value, type) and is_users_module(value.__module__):
            self._add_class(value)
            return Node(value)
        elif isinstance(value, FunctionType) and is_users_code(value.__code__, value.__globals__):
            self.codes[value.__code__] = None
            self._share_globals(value.__globals__, interpreter.globals_read(value.__code__))
            return nodes.FunctionSlots(value)
        elif isinstance(value, MethodType | BuiltinFunctionType) and not isinstance(
            value.__self__, ModuleType | None
        ):
            return Node(value, {"__self__": value.__self__, "__func__": getattr(value, "__func__", None)})
        elif isinstance(value, partial):
            return Node(value, {"func": value.func, "args": value.args, "keywords": value.keywords})
        elif isinstance(value, property):
            return Node(value, {"fget": value.fget})
        elif isinstance(value, staticmethod | classmethod):
            return Node(value, {"__func__": value.__func__})
        elif not isinstance(value, type | ModuleType) and (inner := attributes_of(value).get("__wrapped__")):
            return Node(value, {"__wrapped__": inner})
        return None

    def _add_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if (name := f"class {name_of(base)}") not in self.roots and is_users_module(base.__module__):
                self._classes.local[name_of(base)] = base
                root = self.roots[name] = nodes.ClassSlots(base, {"_abc_impl"})
                root.path, root.label = (name,), base.__name__
                self._enter(root)

    def _node_for_container(self, value: Any, parent: Node, key: Any) -> Node:
        is_inside = key in _MODULE_INSIDES and isinstance(module := parent.value, nn.Module)
        if is_inside and key == "_buffers" and self.is_in_named_module(parent):
            return nodes.Entries(value, value.keys() - vars(module)["_non_persistent_buffers_set"])
        is_small = isinstance(value, dict) and 0 < len(value) <= _MOST_ENTERED
        items = dict.values(value) if isinstance(value, dict) else value
        is_rows = len(value) > _MOST_ROWS and isinstance(next(iter(items)), dict | list | tuple)
        if is_inside or (is_small and not is_rows and all(type(each) is str for each in value)):
            return nodes.Entries(value)
        node = Node(value) if isinstance(value, tuple | frozenset) else nodes.Items(value)
        if len(value) <= _MOST_ENTERED and not is_rows and not isinstance(value, set | frozenset):
            node.first = dict(enumerate(items))
        return node

    def _skipped_in(self, value: Any, parent: Node) -> Container[str]:
        """Name the attributes that are plumbing, or that a tracked object's own state holds."""
        attributes, is_named = attributes_of(value), id(value) in self._named
        if isinstance(value, nn.Module):
            is_tracked = is_named or self.is_in_named_module(parent)
            if isinstance(value, LazyModuleMixin) or (_is_sharded(value) and not is_tracked):
                return _Names(lambda _: True)  # these swap their own parameters and hooks
            if type(value).__module__.startswith(_WRAPPERS) and not _is_sharded(value):
                return _Names(lambda name: name != "_modules")
            of_fsdp = {name for name in attributes if name.startswith("__composable_api")}
            return _MODULE_PLUMBING | of_fsdp | ({"training"} if is_tracked else set())
        skipped = {"_iterator", "end_of_dataloader", "remainder"} if isinstance(value, DataLoader) else set()
        if isinstance(value, Optimizer):
            skipped |= _OPTIMIZER_PLUMBING | {name for name in attributes if name.endswith("_hooks")}
            return skipped | {"state", "param_groups", "defaults"} if is_named else skipped
        if is_named and hasattr(value, "state_dict") and isinstance(state := value.state_dict(), Mapping):
            names = {str(name).strip("_") for name in state}
            held = {id(item) for item in state.values() if not isinstance(item, ATOMS)}
            skipped |= {
                name for name, item in attributes.items() if name.strip("_") in names or id(item) in held
            }
        return skipped


class _Names:
    """The names that pass a test, also those that appear later."""

    def __init__(self, test: Callable[[Any], bool]) -> None:
        self._test = test

    def __contains__(self, name: object) -> bool:
        return self._test(name)


def _is_sharded(module: nn.Module) -> bool:
    return any(base.__name__ == "FSDPModule" for base in type(module).__mro__)


def label_of(parent: Node, key: Any) -> str:
    """Spell a place as the user would."""
    is_inside = parent.path[-1] in _MODULE_INSIDES
    if not parent.label or (key in _MODULE_INSIDES and isinstance(parent.value, nn.Module)):
        return parent.label or str(key)
    is_item = isinstance(parent.value, dict | list | deque | tuple) and not is_inside
    return f"{parent.label}[{key!r}]" if is_item else f"{parent.label}.{key}"
