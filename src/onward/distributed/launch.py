"""Connects the processes that torchrun started, makes them end together, and shows each error once."""

import atexit
import os
import re
import signal
import socket
import sys
import threading
import time
import uuid
import warnings
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from onward.distributed.group import FIRST_ERROR, Group, PeerLost
from onward.errors import OnwardWarning, RunFailure, headline

_POLL_SECONDS = 0.1
_joined: tuple[Any, Group] | None = None
_is_watching = _has_failed = False
_LONGEST_WAIT = timedelta(hours=12)  # a death is noticed at once, and a long validation is no fault
_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def join() -> Group:
    """Connect to the other ranks, if a launcher has started any, and return the group. All must call this."""
    global _joined
    _end_with_torchrun()
    if not dist.is_initialized() and "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        _connect()
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return Group()
    if _joined is None or _joined[0] is not dist.group.WORLD:
        _joined = dist.group.WORLD, _form_group()
    return _joined[1]


def is_first_to_tell(error: BaseException) -> bool:
    """Tell whether this rank should show the error.

    One that several ranks raise is shown once, and a `PeerLost` only if no other error was.
    """
    global _has_failed
    _has_failed = True
    if _joined is None:
        return True
    notes = _joined[1].notes
    with suppress(RuntimeError):  # the store may have gone with its host
        is_first = notes.add("errors", 1) == 1
        if is_first:
            notes.set(FIRST_ERROR, headline(error))
        if isinstance(error, PeerLost):
            return bool(is_first)
        return bool(notes.add(xxhash.xxh3_64_hexdigest(ascii(error).encode()), 1) == 1)
    return True


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def forgo_restarts(cause: signal.Signals) -> None:
    """Keep torchrun from restarting a run that has stopped on purpose.

    It takes a stop for a failure, and would start the run again with a fresh time limit.
    """
    # If it passed the signal on, it is ending already. SIGTERM is also how it prepares a restart.
    if cause is signal.SIGTERM or cause.name in os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", ""):
        return
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0" and os.environ.get("LOCAL_RANK") == "0":
        atexit.register(_terminate_torchrun)


def _terminate_torchrun() -> None:
    launcher = _ancestors()[-1]
    with suppress(OSError):
        command = Path(f"/proc/{launcher}/cmdline").read_bytes()
        if re.search(rb"torchrun\0|torch\.distributed\.run\0", command):  # and not whoever adopts an orphan
            os.kill(launcher, signal.SIGTERM)


def _connect() -> None:
    try:
        store, rank, size = next(rendezvous("env://"))
        store = PrefixStore(_fresh_prefix(store, rank, size), store)
        _choose_interface(store, rank, size)
        dist.init_process_group(_backend(), store=store, rank=rank, world_size=size)
    except (OSError, ValueError, dist.DistError) as error:
        raise RunFailure(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the other processes cannot be reached: {error}\n"
            "Start them all with torchrun, or unset WORLD_SIZE to train alone."
        ) from None
    atexit.register(_disconnect)


def ensure_process_group() -> None:
    """Give a lone process a group of its own, for what in torch needs one."""
    if not dist.is_initialized():
        dist.init_process_group(_backend(), store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
        atexit.register(_disconnect)


def _backend() -> str:
    """Left to choose, a CUDA build would take NCCL alone, even for a model on the CPU."""
    return "cpu:gloo,cuda:nccl" if torch.cuda.device_count() and dist.is_nccl_available() else "gloo"


def _fresh_prefix(store: Any, rank: int, size: int) -> str:
    """Agree on a new prefix for the store's keys.

    torchrun's store outlives a restart, and still holds the addresses of the processes that died.
    """
    own = uuid.uuid4().hex
    if rank:
        store.set(f"onward/hello/{rank}", own)
        prefix: str = store.get(f"onward/welcome/{own}").decode()
        store.add(f"onward/joined/{prefix}", 1)
        return prefix
    deadline = time.monotonic() + store.timeout.total_seconds()
    while store.add(f"onward/joined/{own}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"not all {size} have started")
        hellos = store.multi_get([f"onward/hello/{other}" for other in range(1, size)])
        store.multi_set([f"onward/welcome/{hello.decode()}" for hello in hellos], [own] * len(hellos))
        time.sleep(_POLL_SECONDS / 10)
    return own


def _disconnect() -> None:
    # After an error the others may be inside a collective, which NCCL would wait for.
    if dist.is_initialized() and not (_has_failed and torch.cuda.is_initialized()):
        dist.destroy_process_group()


def _form_group() -> Group:
    rank, size = dist.get_rank(), dist.get_world_size()
    store = dist.distributed_c10d._get_default_store()
    _choose_interface(store, rank, size)  # the user may have joined the processes, with NCCL alone
    channels = [dist.new_group(backend="gloo", timeout=_LONGEST_WAIT) for _ in range(2)]
    prefix = [f"onward/{uuid.uuid4().hex}"]
    dist.broadcast_object_list(prefix, 0, channels[0])
    notes = PrefixStore(prefix[0], store)
    if rank:
        warnings.filterwarnings("ignore", category=OnwardWarning)
    # Gloo's threads need the GIL to let go of the last tensors, and abort if Python has ended by then.
    atexit.register(time.sleep, _POLL_SECONDS)
    show = sys.excepthook

    def show_once(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if is_first_to_tell(error):
            print(error, file=sys.stderr) if kind is PeerLost else show(kind, error, traceback)

    sys.excepthook = show_once
    return Group(rank, size, channels[0], notes, Group(rank, size, channels[1], notes))


def _end_with_torchrun() -> None:
    """Kill this process when torchrun ends.

    A SIGKILL would leave its children running, since each has a session of its own.
    """
    global _is_watching
    if is_under_torchrun() and not _is_watching:
        _is_watching = True
        threading.Thread(target=_watch, args=(_ancestors(),), name="onward-watch", daemon=True).start()
        _require_torchrun()


def _require_torchrun() -> None:
    """Fail if torchrun died before the watch began. Its store was listening before this process started."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        try:
            socket.create_connection((host, port)).close()  # torch would retry for half an hour
        except OSError as error:
            raise RunFailure(f"torchrun has ended, or cannot be reached at {host}:{port}: {error}") from None


def _watch(ancestors: tuple[int, ...]) -> None:
    while _ancestors() == ancestors:
        time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


def _ancestors() -> tuple[int, ...]:
    """Return the parents of this process and of its session leader.

    The second is torchrun, even with a script in between.
    """
    with suppress(OSError):
        if (leader := os.getsid(0)) != os.getpid():
            fields = Path(f"/proc/{leader}/stat").read_bytes().rpartition(b") ")[2].split()
            return os.getppid(), int(fields[1])
    return (os.getppid(),)


def _choose_interface(store: Any, rank: int, size: int) -> None:
    """Tell Gloo to use the network interface by which this rank reaches the store. All must call this.

    Left alone, Gloo offers the other hosts the address of this host's name, which is often a loopback
    address.
    """
    server = store
    while hasattr(server, "underlying_store"):
        server = server.underlying_store
    if not hasattr(server, "host"):
        return
    own = _address_towards(server.host)
    store.set(f"onward/address/{rank}", own)
    if os.environ.get(_INTERFACE_VARIABLE):
        return
    if not own:  # the store is on this host, so only the others know the way
        others = store.multi_get([f"onward/address/{other}" for other in range(size)])
        own = _address_towards(other.decode()) if (other := next(filter(None, others), None)) else ""
    if own and (name := _interface_with(own)):
        os.environ[_INTERFACE_VARIABLE] = name


def _address_towards(host: str) -> str:
    """Return this host's address on the route to `host`, or "" for loopback. No packet is sent."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                own: str = probe.getsockname()[0]
                return "" if ip_address(own).is_loopback else own
    return ""


def _interface_with(address: str) -> str | None:
    import psutil

    owners = {each.address: name for name, addresses in psutil.net_if_addrs().items() for each in addresses}
    return owners.get(address)
