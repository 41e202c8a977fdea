"""The state that was found, as one part of a checkpoint.

Each piece is a slot (a variable, an attribute or an entry) that holds something else than when the loop
began, or an object whose contents have changed. All else is a setting, and is neither stored nor put back.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from onward.checkpoint.codec.instances import Classes
from onward.checkpoint.codec.values import Decoder, Encoder
from onward.checkpoint.discovery import nodes
from onward.checkpoint.discovery.changes import Change, Changes
from onward.checkpoint.discovery.codec import MISFITS, FoundDecoder, FoundEncoder
from onward.checkpoint.discovery.edits import FirstValues
from onward.checkpoint.discovery.epochs_data import EpochsData
from onward.checkpoint.discovery.graph import DATA, TRACKED, Graph
from onward.checkpoint.discovery.kinds import is_same
from onward.checkpoint.discovery.nodes import ABSENT, Node, Scope, Slots
from onward.checkpoint.discovery.pieces import Limit, Lost, Piece, PieceWriter
from onward.checkpoint.discovery.renames import Variables, follow_renames, variables_of
from onward.checkpoint.manifest import FOUND, state_digest
from onward.checkpoint.tensor_files import describe, new_tensor

_AT_A_SAVE, _AT_AN_EPOCH = Limit(400 * 10**6, 10**6), Limit(4 * 10**6, 20_000)
_MOST_GRADIENTS = 2**22  # numbers. More are likely a teacher's, which nothing reads.
_EPOCH_PREFIX = "epoch start/"


class _EpochStart(NamedTuple):
    """The small pieces as they were when the epoch began, and the names of those that were too large."""

    pieces: list[Piece]
    tensors: dict[str, Tensor]
    too_large: list[str]


class FoundState:
    """Finds, encodes and restores the state that nobody named. It is empty until `begin`."""

    def __init__(self, named: Mapping[str, Any], classes: Classes, sees_stack: bool) -> None:
        """Without `sees_stack`, the variables of the code that has called the loop are not looked at."""
        self._named = named
        self._classes = classes
        self._graph: Graph | None = None
        self._epoch_start: _EpochStart | None = None
        self._too_large: dict[Limit, set[str]] = {_AT_A_SAVE: set(), _AT_AN_EPOCH: set()}
        self._sees_stack = sees_stack
        self._is_same_count = True
        self._variables: Variables = {}  # at the latest save
        self._handed_on: list[Piece] = []
        self.changes: Changes
        self.epochs_data: EpochsData
        self.first_values = FirstValues(named, sees_stack)
        self.ignored: list[str] = []
        self.lost: dict[str, Lost] = {}
        """All that has changed in this start and could not be stored, or could not be put back."""
        self.stored_names: list[str] = []
        """Those of the latest save that the user would call state."""
        self.is_at_the_end = False

    def begin(self, data: Mapping[str, Any], owned: Collection[Any]) -> None:
        """Note how all stands as the loop begins. `owned` is what other parts of the checkpoint hold."""
        self._graph = graph = Graph(self._named, self._classes, owned, self._sees_stack)
        graph.add_variables()
        graph.add_root(DATA, data)
        self.changes = Changes(graph, self.ignored)
        self.epochs_data = EpochsData(graph, self._classes, self.first_values.notes)

    def optimizers(self) -> dict[str, Optimizer]:
        """Give those that were there when the loop began, and that nobody named."""
        found = self._graph.nodes.values() if self._graph else ()
        named = set(map(id, self._named.values()))
        return {
            n.label: n.value
            for n in found
            if n.unit is n and isinstance(n.value, Optimizer) and id(n.value) not in named
        }

    def parameters(self) -> dict[Tensor, str]:
        """Give some tensors that gather gradients though no tracked module has them, the smallest first."""
        found = self._graph.nodes.values() if self._graph else ()
        leaves = [n for n in found if type(n) is nodes.Values and getattr(n.value, "requires_grad", False)]
        leaves = sorted((node for node in leaves if node.value.is_leaf), key=lambda node: node.value.numel())
        totals = accumulate(node.value.numel() for node in leaves)
        return {n.value: n.label for n, total in zip(leaves, totals, strict=True) if total <= _MOST_GRADIENTS}

    def encode(self, encoder: Encoder) -> Any:
        writer = self._write(encoder, _AT_A_SAVE, with_epochs_variables=True)
        state: dict[str, Any] = {"pieces": writer.pieces if writer else []}
        state["lost"] = [list(lost) for lost in writer.lost] if writer else []
        state["variables"] = self._variables if state["pieces"] else {}
        if self._handed_on and not self.is_at_the_end:
            state["handed_on"] = self._handed_on
        if writer and (data := self.epochs_data.encode(encoder)):
            state["epoch_data"] = data
        names = (piece["name"] for piece in state["pieces"] if piece["kind"] != "steady")
        self.stored_names = [] if self.is_at_the_end else list(dict.fromkeys(names))
        if any(map(self._reshapes_a_model, state["pieces"])):
            state["reshapes"] = True
        if start := self._epoch_start:
            state["epoch_start"] = {"pieces": start.pieces, "too_large": start.too_large}
            encoder.tensors |= start.tensors
        return state

    def digests(self, is_light: bool) -> dict[str, str]:
        """Give a text for each piece, or each small one, that is equal only where the values are."""
        writer = self._write(encoder := Encoder(FOUND), _AT_AN_EPOCH if is_light else _AT_A_SAVE, True)
        entries = {name: describe(tensor) for name, tensor in encoder.tensors.items()}
        return {
            piece["label"]: digest_of(piece.get("value"), entries)
            for piece in (writer.pieces if writer else ())
        }

    def begin_epoch(self) -> None:
        """Copy what the code at the top of the epoch is about to see, since a restart runs that again."""
        writer = self._write(encoder := Encoder(FOUND), _AT_AN_EPOCH, False, _EPOCH_PREFIX)
        assert writer is not None
        tensors = {name: tensor.clone() for name, tensor in encoder.tensors.items()}
        self._epoch_start = _EpochStart(writer.pieces, tensors, sorted(writer.too_large))

    def end_epoch(self) -> None:
        self._epoch_start = None
        self.epochs_data.hold({})
        self.changes.forget_epoch()

    def has_changes(self) -> bool:
        return bool(self._stored_changes())

    def may_be_changed_by(self, used: Mapping[str, Any], also: Collection[Any] = ()) -> bool:
        """Tell whether the code of these objects can reach anything that has changed, or is in `also`."""
        changes = self._stored_changes()
        if not (changes or also):
            return False
        reach = Graph(used, Classes(()), (), sees_stack=False)
        # What is passed over, as a Run is, has no node. A class is a root.
        holders = (*reach.nodes.values(), *reach.roots.values())
        reached = {id(each) for node in holders for each in node.first.values()}
        reached |= {id(node.value) for node in holders if not isinstance(node, Scope)}
        names = {(scope.path[0], name) for scope in reach.scopes() for name in scope.first}
        return any(id(each) in reached for each in also) or any(
            id(change.node.value) in reached or change.path in names for change in changes
        )

    def _stored_changes(self) -> list[Change]:
        assert self._graph is not None
        with self._graph.stack(may_leave=False) as scopes:
            changes = self.changes.since_the_start(scopes, is_light=False)
            return [change for change in changes if not self.changes.is_cache(change)]

    def variables(self) -> list[Node]:
        """List the objects that the user's variables and attributes held when the loop began."""
        found = self._graph.nodes.values() if self._graph else ()
        return [node for node in found if not node.unit and not self.changes.is_ignored(node.label)]

    def heavy_tensors(self) -> dict[str, list[Tensor]]:
        """Give the tensors that are known to change in each module and optimizer that nobody named."""
        found: dict[str, list[Tensor]] = {}
        for change, _ in self.changes.known.values():
            if (unit := change.node.unit) and isinstance(change.node.value, Tensor):
                found.setdefault(unit.label, []).append(change.node.value)
        return found

    def take_over(self, stored: Any, is_same_count: bool, differs_by_process: bool) -> None:
        """Learn from a checkpoint what could not be stored, and compare the first values."""
        assert self._graph is not None
        self._is_same_count = is_same_count
        self.lost |= {str(fields[0]): Lost(*fields) for fields in stored["lost"]}
        with self._graph.stack(may_leave=True):
            self._variables = stored.get("variables", {})
            self._follow_renames(stored["pieces"])
            pieces = [*stored["pieces"], *stored.get("handed_on", ())]
            for piece in pieces if is_same_count or not differs_by_process else ():
                with suppress(*MISFITS):
                    if piece["first"] and (change := self._place_of(piece)):
                        self.first_values.compare(piece, change, self.changes.describe_first(change))

    def restore(self, stored: Any, decoder: Decoder) -> None:
        """Put back the checkpoint's pieces. Those that no longer have a place are added to `lost`."""
        # A steady value may follow from the number of processes.
        self._put_back(
            stored["pieces"], decoder, lambda piece: self._is_same_count or piece["kind"] != "steady"
        )

    def restore_models(self, stored: Any, decoder: Decoder) -> None:
        """Put back only what lies in the tracked modules, so that their own state fits them."""
        self._put_back(stored["pieces"], decoder, self._is_in_a_model)

    def undoing(self) -> Callable[[], None]:
        """Give a function that takes back what the loop has done, wherever nobody has set it since."""
        left: list[tuple[Change, Any]] = []
        if self._graph is not None:
            with self._graph.stack(may_leave=True) as scopes:
                left = [
                    (change, change.value) for change in self.changes.since_the_start(scopes, is_light=True)
                ]

        def undo() -> None:
            for change, value in left:
                if change.value is value:
                    change.node.undo(change.key)

        return undo

    def restore_epoch_start(self, stored: Any, decoder: Decoder) -> None:
        """Put back what the top of the interrupted epoch saw. What is large comes from the checkpoint."""
        start = stored.get("epoch_start", {"pieces": [], "too_large": []})
        names = [name for name in decoder.entries if name.startswith(_EPOCH_PREFIX)]
        tensors = {name: new_tensor(decoder.entries[name]) for name in names}
        for name, tensor in tensors.items():
            decoder.read_into(name, tensor)
        self._epoch_start = _EpochStart(start["pieces"], tensors, start["too_large"])

        def is_large(piece: Piece) -> bool:
            is_outer = piece["kind"] in ("slot", "contents")
            return is_outer and (piece.get("heavy", False) or piece["name"] in start["too_large"])

        self._put_back(stored["pieces"], decoder, is_large)
        self._put_back(start["pieces"], decoder, bool)
        earlier = [piece["path"] for piece in start["pieces"]]
        for piece in filter(self._is_in_a_model, stored["pieces"] if stored.get("reshapes") else ()):
            with suppress(*MISFITS):  # undo what `restore_models` has done, and this epoch did not begin with
                if not is_large(piece) and piece["path"] not in earlier and (change := self._place_of(piece)):
                    change.node.undo(change.key)

    def _write(
        self, target: Encoder, limit: Limit, with_epochs_variables: bool, prefix: str = ""
    ) -> PieceWriter | None:
        if (graph := self._graph) is None:
            return None
        modules = [value for value in self._named.values() if isinstance(value, nn.Module)]
        encoder = FoundEncoder(target, graph, self._classes, modules)
        encoder.prefix = prefix
        writer = PieceWriter(graph, self.changes, encoder, limit)
        with graph.stack(self.is_at_the_end) as scopes:
            changes = self.changes.since_the_start(scopes, is_light=limit is _AT_AN_EPOCH)
            changes += self.changes.of_the_epoch(scopes) if with_epochs_variables else []
            writer.write(changes, self._too_large[limit])
            if limit is _AT_A_SAVE:
                self._variables, self._handed_on = variables_of(scopes), self.changes.handed_on(scopes)
        self._too_large[limit] |= writer.too_large
        is_final = limit is _AT_A_SAVE
        self.lost |= {
            lost.name: lost for lost in writer.lost if is_final or lost.name not in writer.too_large
        }
        return writer

    def _put_back(self, pieces: list[Piece], source: Decoder, is_wanted: Callable[[Piece], bool]) -> None:
        assert self._graph is not None
        decoder = FoundDecoder(source, self._graph, self._classes, pieces)
        with self._graph.stack(may_leave=True):
            self._follow_renames(list(filter(is_wanted, pieces)))
            for piece in filter(is_wanted, pieces):
                try:
                    if (change := self._place_of(piece)) and piece["label"] not in self.first_values.edited:
                        self._put(change, piece, decoder)
                except MISFITS as error:
                    why = "" if isinstance(error, LookupError) else f" ({error})"
                    fault = f"was not put back, since the script no longer has a place for it{why}"
                    cure = "If it was renamed or moved, undo that."
                    self.lost[piece["name"]] = Lost(piece["name"], None, fault, cure, True)

    def _follow_renames(self, pieces: list[Piece]) -> None:
        assert self._graph is not None
        for news in follow_renames(self._graph, self._variables, pieces):
            if isinstance(news, Lost):
                self.lost[news.name] = news
            else:
                self.first_values.notes.append(news)

    def _put(self, change: Change, piece: Piece, decoder: FoundDecoder) -> None:
        node = change.node
        if change.kind == "contents":
            decoder.fill(node.value, piece["value"])
        else:
            assert isinstance(node, Slots)
            live = None if change.value is ABSENT else change.value
            value = decoder.decode(piece["value"], live) if "value" in piece else ABSENT
            node.write(change.key, value)
            if change.kind == "steady" and not is_same(value, live):
                note = f"`{change.label}` was {value} when this epoch began, and keeps that until it ends."
                self.first_values.notes.append(note)
        if change.kind in ("slot", "contents"):
            self.changes.remember(change, piece["first"])

    def _place_of(self, piece: Piece) -> Change | None:
        """Find where a piece belongs now. None if the script has no more use for it."""
        assert self._graph is not None
        path = self._graph.present(tuple(piece["path"]))
        if self.changes.is_ignored(piece["label"]):
            return None
        try:
            node = self._graph.resolve(path if piece["kind"] == "contents" else path[:-1])
        except LookupError:
            root = self._graph.roots.get(str(path[0]))
            if root is not None and path[1] not in root.first:  # the variable is gone, or nothing reads it
                return None
            raise
        if piece["kind"] == "contents":
            if isinstance(node, nodes.Hidden) or type(node) in (nodes.Node, Slots):
                raise TypeError(f"it is a {type(node.value).__name__} now")
            return Change("contents", node)
        if not isinstance(node, Slots):
            raise TypeError(f"it is in a {type(node.value).__name__} now")
        if isinstance(node, Scope) and path[-1] not in node.live:
            return None
        if piece["first"] and path[-1] not in node.first and not isinstance(node, Scope):
            raise LookupError  # the object began with this attribute, and no longer does
        return Change(piece["kind"], node, path[-1])

    def _is_in_a_model(self, piece: Piece) -> bool:
        """Count the parameters that a tracked optimizer has been given as part of the model."""
        path = piece["path"]
        is_in_a_module = isinstance(self._named.get(path[1]), nn.Module)
        return path[0] == TRACKED and (is_in_a_module or path[-1] == nodes.ADDED)

    def _reshapes_a_model(self, piece: Piece) -> bool:
        """Tell whether a tracked module's own state fits only after this piece has been put back."""
        path = piece["path"]
        if not self._is_in_a_model(piece):
            return False
        if piece["kind"] == "contents":
            return path[-1] in ("_parameters", "_buffers", "_modules") or _is_a_new_shape(piece)
        return path[-2] in ("_parameters", "_modules") or path[-1] == nodes.ADDED


def _is_a_new_shape(piece: Piece) -> bool:
    return piece["kind"] == "contents" and isinstance(piece["value"], dict) and "$weight" in piece["value"]


def digest_of(value: Any, entries: Mapping[str, Any]) -> str:
    """Give a number as it is, and anything else as "#" and a digest."""
    return repr(value) if type(value) in (int, float, bool) else f"#{state_digest(value, entries)}"
