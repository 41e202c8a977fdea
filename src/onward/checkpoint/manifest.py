"""A checkpoint's table of contents. It is written last, and its last field is its own checksum."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from operator import not_
from typing import Annotated, Any, Literal, Self

import xxhash
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from onward.errors import DamageError, OnwardError
from onward.redaction import redacted

FORMAT = 2
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 256 * 2**20
MAX_NESTING = 150
STATE = "run.state"
FOUND = "run.found"
MAX_THREADS = 4096
MAX_SLICES = 2**20

# torch's name for each type that safetensors has, with that format's name and the size in bytes.
DTYPES = {
    "bool": ("BOOL", 1),
    "uint8": ("U8", 1),
    "int8": ("I8", 1),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "uint16": ("U16", 2),
    "int16": ("I16", 2),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "uint32": ("U32", 4),
    "int32": ("I32", 4),
    "float32": ("F32", 4),
    "uint64": ("U64", 8),
    "int64": ("I64", 8),
    "float64": ("F64", 8),
    "complex64": ("C64", 8),
}

Count = Annotated[int, Field(ge=0, lt=2**63)]
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]{0,200}\.safetensors$")]
ObjectName = Annotated[str, Field(pattern=r"^(run\.)?\w{1,100}$")]
_TRAILER = b',"checksum":"%s"}\n'
_TRAILER_SIZE = len(_TRAILER % (b"0" * 32))


class _Part(BaseModel):
    """Is validated strictly, since it comes from a file."""

    model_config = ConfigDict(strict=True, defer_build=True)


class FileEntry(_Part):
    """Describes one safetensors file."""

    size: Count
    header_size: Count
    header_checksum: str


class Piece(_Part):
    """Bytes of a tensor, in one file."""

    file: FileName
    offset: Count
    size: Count
    checksum: str


class TensorEntry(_Part):
    """With neither a file nor pieces it is left out: the user's code builds it, or `frozen_in` has it."""

    dtype: str
    shape: Annotated[list[Count], Field(max_length=64)]
    checksum: str
    file: FileName | None = None
    offset: Count = 0
    pieces: list[Piece] = Field(default_factory=list, exclude_if=not_)  # of a sharded one, in order

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][1]

    @property
    def is_left_out(self) -> bool:
        return self.file is None and not self.pieces

    @property
    def stored_as(self) -> list[Piece]:
        if self.file is None:
            return self.pieces
        return [
            Piece.model_construct(file=self.file, offset=self.offset, size=self.size, checksum=self.checksum)
        ]


class Own(_Part):
    """Where one process's state of an object differs from process 0's."""

    digest: str
    state: Any  # None where only tensors differ
    tensors: dict[str, TensorEntry]


class ObjectEntry(_Part):
    """Holds one tracked object's state, and says where its tensors are."""

    kind: str
    digest: str
    state: Any
    tensors: dict[str, TensorEntry]
    own: dict[str, Own] = Field(default_factory=dict, exclude_if=not_)  # by rank

    def with_own(self, own: Own) -> tuple[Any, dict[str, TensorEntry]]:
        return self.state if own.state is None else own.state, self.tensors | own.tensors

    def as_held_by(self, rank: int) -> "ObjectEntry":
        if (own := self.own.get(str(rank))) is None:
            return self
        state, tensors = self.with_own(own)
        return ObjectEntry(kind=self.kind, digest=own.digest, state=state, tensors=tensors)

    def all_tensors(self) -> list[tuple[str, TensorEntry]]:
        return [item for own in self.own.values() for item in own.tensors.items()] + list(
            self.tensors.items()
        )


class KeptWeights(_Part):
    """Objects as they were when `run.keep` was called, where they had changed by the time of the save."""

    names: list[str]
    objects: dict[ObjectName, ObjectEntry]


class _FoundPiece(_Part):
    name: str
    label: str
    path: Annotated[list[str | int], Field(min_length=2)]
    kind: Literal["slot", "contents", "epoch", "steady"]
    first: str | None
    bytes: Count


class _FoundAtEpochStart(_Part):
    pieces: list[_FoundPiece]
    too_large: list[str]


class _Found(_Part):
    """The shape of the found state."""

    pieces: list[_FoundPiece]
    lost: list[Annotated[list[str | bool | None], Field(min_length=5, max_length=5)]]
    variables: dict[str, dict[str, str]] = {}
    handed_on: list[dict[str, Any]] = []
    epoch_start: _FoundAtEpochStart | None = None


class Progress(_Part):
    """Where the loop stood."""

    step: Count
    epoch: Count
    offset: Count
    batch_index: Count
    examples: Count
    grouped_by: (
        Annotated[list[Annotated[Count, Field(gt=0)] | None], Field(min_length=2, max_length=2)] | None
    )
    epoch_begun: bool  # the code at the top of the epoch has run
    ended: bool  # the loop ran to its end
    ended_for_good: bool  # by run.finish()
    loop_ends: list[Count] = Field(
        default_factory=list, exclude_if=not_
    )  # the last step of each earlier loop


class LogMark(_Part):
    """How much of metrics.jsonl belongs to the checkpoint, and what was logged but is not in it yet."""

    length: Count = 0
    checksum: str = ""
    window: dict[str, Annotated[list[Any], Field(min_length=2, max_length=2)]] = {}

    @model_validator(mode="after")
    def _totals_are_numbers(self) -> Self:
        for total, steps in self.window.values():
            if not _is_whole(steps, 0, 2**63) or (steps and not isinstance(total, int | float)):
                raise ValueError("each entry of the window should be a sum and a number of steps")
        return self


class ForkMark(_Part):
    """On the checkpoint that a fork starts from."""

    accepts_changes: bool  # it was given settings of its own


class SeedOrigin(_Part):
    """How the script stood at the run's first start."""

    script: int  # the seed that it had for its next run
    given: int | None  # the number that it had seeded with
    # What each global generator had started from, where the script left that to chance.
    torch_seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    numpy_entropy: Annotated[int, Field(ge=0)] | None = None
    random_state: Annotated[str, Field(pattern=r"^[0-9a-f]+$", min_length=5000, max_length=5000)] | None = (
        None
    )


class Manifest(_Part):
    """Describes one checkpoint."""

    format: int = FORMAT
    progress: Progress
    kept: dict[str, Count]
    kept_earlier: list[Count] = Field(default_factory=list, exclude_if=not_)  # as earlier loops ended
    identity: dict[str, Any]
    hyperparameters: dict[str, Any]
    environment: dict[str, Any]
    inexact: list[str]
    log: LogMark
    processes: Annotated[Count, Field(gt=0)] = 1
    needs_same_processes: bool = False  # to be exact
    is_scored_at_end: bool = False  # so it is not finished until the log has a test row
    unhealthy: dict[str, list[str]] = {}  # what has turned NaN or infinite, by object
    poisoned: list[str] = []  # those of the objects that training cannot go on from
    last_finite_step: Count | None = None  # the newest checkpoint before that
    nonfinite_by_design: list[str] = []
    fork: ForkMark | None = Field(default=None, exclude_if=not_)
    frozen_in: Count | None = Field(
        default=None, exclude_if=lambda step: step is None
    )  # has what is left out
    seed_origin: SeedOrigin | None = None
    witness: str | None = None  # under which witness.json has the steps that followed
    accepted_causes: list[str] = []  # kinds of mismatch that the owner has accepted, and that will recur
    files: dict[FileName, FileEntry] = {}
    objects: dict[ObjectName, ObjectEntry] = {}
    kept_weights: list[KeptWeights] = []

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def needed_steps(self) -> set[int]:
        """The checkpoints that a resume from this one may read."""
        frozen = [] if self.frozen_in is None else [self.frozen_in]
        return {*self.kept.values(), *self.kept_earlier, *self.progress.loop_ends, *frozen}

    @property
    def is_open_fork(self) -> bool:
        return bool(self.fork and self.fork.accepts_changes)

    @property
    def digest(self) -> str:
        """One value for all tracked state. Found state is left out, since it may hold timings."""
        objects = {name: entry for name, entry in self.objects.items() if name != FOUND}
        digests = {name: entry.digest for name, entry in objects.items()}
        for name, entry in objects.items():
            digests |= {f"{name} {rank}": own.digest for rank, own in entry.own.items()}
        return checksum(json.dumps(digests, sort_keys=True).encode())

    @property
    def found_pieces(self) -> list[dict[str, Any]]:
        return self.objects[FOUND].state["pieces"] if FOUND in self.objects else []

    @property
    def found_sizes(self) -> dict[str, int]:
        """The bytes of each variable, attribute, module or optimizer that was found."""
        sizes = Counter[str]()
        for piece in self.found_pieces:
            sizes[piece["name"]] += piece["bytes"]
        return dict(sizes)

    @property
    def differs_by_process(self) -> bool:
        return any(stored.own for stored in self.objects.values())

    @property
    def fault(self) -> str | None:
        """What is not finite, in a few words."""
        by_harm = sorted(self.unhealthy.items(), key=lambda item: item[0] not in self.poisoned)
        places = [f"{owner}.{name}" for owner, names in by_harm for name in names]
        if len(places) > 1:
            return f"{places[0]} and {len(places) - 1} more are not finite"
        return f"{places[0]} is not finite" if places else None

    def is_poisoned(self, in_weights: bool = False) -> bool:
        """Whether training cannot go on from here, or with `in_weights`, the model cannot be used."""
        if in_weights:
            kinds = {stored.kind for name, stored in self.objects.items() if name in self.poisoned}
            return bool(kinds & {"module", "MovingAverage"})
        return bool(self.poisoned)

    def all_objects(self) -> list[ObjectEntry]:
        return [
            *self.objects.values(),
            *(each for kept in self.kept_weights for each in kept.objects.values()),
        ]

    def as_kept(self, name: str | None) -> Self:
        """This checkpoint with the weights that were kept under `name` in the place of its own."""
        if (kept := next((each for each in self.kept_weights if name in each.names), None)) is None:
            return self
        changes = {
            "objects": self.objects | kept.objects,
            "kept_weights": [],
            "poisoned": [owner for owner in self.poisoned if owner not in kept.objects],
            "kept": {
                name: step for name, step in self.kept.items() if step != self.step or name in kept.names
            },
            "unhealthy": {
                owner: names for owner, names in self.unhealthy.items() if owner not in kept.objects
            },
        }
        view = self.model_copy(update=changes)
        view.drop_unused_files()
        return view

    def drop_unused_files(self) -> None:
        tensors = (tensor for stored in self.all_objects() for _, tensor in stored.all_tensors())
        used = {piece.file for tensor in tensors for piece in tensor.stored_as}
        self.files = {file: entry for file, entry in self.files.items() if file in used}

    @model_validator(mode="after")
    def _migrate_format_1(self) -> Self:
        if self.format == 1:
            self.identity, self.hyperparameters = redacted(self.identity), redacted(self.hyperparameters)
        if self.format == 1 and self.last_finite_step is not None:
            self.unhealthy = {name: ["weights"] for name, o in self.objects.items() if o.kind == "module"}
            self.poisoned = list(self.unhealthy)
        return self

    @model_validator(mode="after")
    def _inherited_settings_are_in_range(self) -> Self:
        for key, most in (("threads", MAX_THREADS), ("slices", MAX_SLICES)):
            if not _is_whole(self.identity.get(key, 1), 1, most):
                raise ValueError(f"{key} should be from 1 to {most}")
        if type(self.identity.get("seed")) is not int:
            raise ValueError("seed should be a whole number")
        return self

    @model_validator(mode="after")
    def _tensors_fill_their_files(self) -> Self:
        """No reader can then be led past a file's end, and no byte escapes a checksum."""
        ends = {name: entry.header_size for name, entry in self.files.items()}
        pieces = []
        for entry in self.all_objects():
            for _, tensor in entry.all_tensors():
                if tensor.dtype not in DTYPES:
                    raise ValueError("a tensor has an unknown type")
                if tensor.is_left_out and entry.kind != "module":
                    raise ValueError("only a module's tensors can be left out")
                if tensor.pieces and (
                    tensor.file or sum(piece.size for piece in tensor.pieces) != tensor.size
                ):
                    raise ValueError("a tensor's pieces do not add up to it")
                pieces += tensor.stored_as
        for piece in sorted(pieces, key=lambda piece: (piece.offset, piece.size)):
            if ends.get(piece.file) != piece.offset:
                raise ValueError(f"the tensors of {piece.file} do not follow each other")
            ends[piece.file] += piece.size
        if ends != {name: entry.size for name, entry in self.files.items()}:
            raise ValueError("the tensors do not fill their files")
        return self

    @model_validator(mode="after")
    def _states_match_their_digests(self) -> Self:
        kept = (item for each in self.kept_weights for item in each.objects.items())
        for name, entry in (*self.objects.items(), *kept):
            try:
                is_sound = state_digest(entry.state, entry.tensors) == entry.digest
                is_sound &= all(
                    state_digest(*entry.with_own(own)) == own.digest for own in entry.own.values()
                )
                is_sound &= entry.kind != "module" or isinstance(entry.state["weights"], dict)
                for state in (entry.state, *(entry.with_own(own)[0] for own in entry.own.values())):
                    is_sound &= name != FOUND or bool(_Found.model_validate(state))
            except (LookupError, TypeError, ValidationError):
                is_sound = False
            if not is_sound:
                raise ValueError(f"the state of `{name}` is not what its digest stands for")
        return self

    def to_bytes(self) -> bytes:
        body = json.dumps(self.model_dump(), separators=(",", ":")).encode()[:-1]
        if len(body) + _TRAILER_SIZE > MAX_MANIFEST_BYTES:
            raise OnwardError(
                f"The tracked state holds over {MAX_MANIFEST_BYTES >> 20} MB of plain Python values. "
                "Keep long lists of numbers as tensors or NumPy arrays."
            )
        return body + _TRAILER % checksum(body).encode()

    @classmethod
    def from_bytes(cls, data: bytes, where: str) -> Self:
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError):
            raise DamageError(f"{where} is not valid JSON") from None
        if _is_flipped(data, fields):
            raise DamageError(f"{where} does not match its checksum")
        require_known_format(fields, where)
        if _is_nested_too_deeply(fields):
            raise DamageError(f"{where} is nested more than {MAX_NESTING} levels deep")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"]))[:200]
            raise DamageError(f"{where} is malformed ({place or 'as a whole'}: {fault['msg']})") from None


def checksum(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def state_digest(state: Any, tensors: Mapping[str, TensorEntry]) -> str:
    """Depends on values alone: not on devices, layouts, ties, or the order of a dict."""

    def by_value(node: Any) -> Any:
        if isinstance(node, list):
            return [by_value(child) for child in node]
        if not isinstance(node, dict):
            return node
        if "$tensor" in node:
            entry = tensors[node["$tensor"]["name"]]
            return [entry.dtype, entry.shape, entry.checksum]
        return {key: by_value(child) for key, child in node.items()}

    return checksum(json.dumps(by_value(state), sort_keys=True).encode())


def require_known_format(fields: Any, where: str) -> None:
    version = fields.get("format") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise OnwardError(
            f"{where} has format {version}, and this version of Onward reads up to format {FORMAT}. "
            "Nothing was changed. Upgrade Onward to open it."
        )


def _is_whole(value: Any, least: int, most: int) -> bool:
    return type(value) is int and least <= value <= most


def _is_flipped(data: bytes, fields: Any) -> bool:
    if _is_signed(data):
        return False
    # Another format may be signed in another way, so it gets the benefit of the doubt. One that is
    # signed once it names a known format again has only had that digit damaged.
    is_newer = (
        isinstance(fields, dict) and isinstance(fields.get("format"), int) and fields["format"] > FORMAT
    )
    mended = (re.sub(rb'^{"format":[0-9]+', b'{"format":%d' % known, data) for known in range(1, FORMAT + 1))
    return not is_newer or any(map(_is_signed, mended))


def _is_signed(data: bytes) -> bool:
    return data[-_TRAILER_SIZE:] == _TRAILER % checksum(data[:-_TRAILER_SIZE]).encode()


def _is_nested_too_deeply(tree: Any) -> bool:
    level = [tree]
    for _ in range(MAX_NESTING):
        children = (c for node in level for c in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)
