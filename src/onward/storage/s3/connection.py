"""Requests to an S3 server, each with a deadline, retries, and an error that a user can act on.

s3fs finds the endpoint and the credentials, and signs and sends. Its own time-outs cover only the wait
for an answer, so an upload that the server stops reading would hang for ever.
"""

import asyncio
import errno
import os
import selectors
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import cache
from itertools import count
from typing import Any, TypeVar

import aiohttp
import fsspec.config
from botocore import exceptions
from s3fs import S3FileSystem

from onward.errors import RunFailure
from onward.storage.interface import seconds_from

T = TypeVar("T")

_DEFAULT_SECONDS = 20.0
_BYTES_PER_TIMEOUT = 4 * 2**20
# Amazon says that joining the parts of an upload "could take several minutes". Other stores copy them.
_TIMEOUTS_TO_JOIN, _JOINED_BYTES_PER_TIMEOUT = 30, 64 * 2**20
_PAUSES = (0.05, 0.1, 0.2, 0.4)  # before each further try, as shares of the time-out
_CUT_OFF = (
    ConnectionError,
    aiohttp.ClientError,
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
)
_BUSY = {"RequestTimeout", "SlowDown", "InternalError", "ConditionalRequestConflict"}
_GARBLED = {"BadDigest", "IncompleteBody", "MalformedXML"}


class S3Error(RunFailure, OSError):
    """Reports a failed request: an OSError to code that handles those, and otherwise a plain message."""

    status = 0
    """Of the HTTP answer, if there was one."""
    is_transient = False


class Connection:
    """Sends requests on a thread of its own, and tries them again while their failure may pass."""

    def __init__(self) -> None:
        self._seconds = seconds_from("ONWARD_S3_TIMEOUT_SECONDS", _DEFAULT_SECONDS)
        self._settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
        self._is_down = False

    @property
    def _fs(self) -> Any:
        return _file_system(os.getpid(), self._seconds, self._settings)

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))

    def deadline(self, size: int = 0) -> asyncio.Timeout:
        """For one try that moves `size` bytes."""
        return asyncio.timeout(self._seconds * (1 + size / _BYTES_PER_TIMEOUT))

    # s3fs has no other names for its coroutines, and its blocking wrappers cannot run on our event loop.

    async def send(self, method: str, size: int | None = 0, **arguments: Any) -> Any:
        """Make one try of a request. Without a `size`, the deadline is the caller's to set."""
        async with nullcontext() if size is None else self.deadline(size):
            return await self._fs._call_s3(method, **arguments)  # noqa: SLF001

    async def copy(self, source: str, target: str, size: int) -> None:
        """Make one try to copy an object on the server, in parts if it is large."""
        async with self.deadline(size):
            await self._fs._cp_file(source, target)  # noqa: SLF001

    async def retried(self, where: str, attempt: Callable[[], Awaitable[T]]) -> T:
        pauses = iter(_PAUSES)
        while True:
            try:
                result = await attempt()
            except Exception as error:
                failure = self._explain(where, error)
                if not (isinstance(failure, S3Error) and failure.is_transient):
                    self._is_down = False
                    raise failure from None
                # Once one request has given up the rest get one try, or closing would take many minutes.
                if self._is_down or (pause := next(pauses, None)) is None:
                    self._is_down = True
                    raise failure from None
                await asyncio.sleep(pause * self._seconds)
            else:
                self._is_down = False
                return result

    async def complete_upload(
        self, where: str, size: int, arrived: Callable[[], Awaitable[Any]], **arguments: Any
    ) -> Any:
        """Waits long, but only while the server answers. `arrived` gives the object's head once it is there.

        A server goes on joining the parts when the connection is cut, and refuses a further try meanwhile
        and afterwards, each store in its own words. So the object decides, and not the answer.
        """
        patience = self._seconds * (_TIMEOUTS_TO_JOIN + size / _JOINED_BYTES_PER_TIMEOUT)
        give_up_at = time.monotonic() + patience
        for tries in count():
            sending = self.send("complete_multipart_upload", None, **arguments)
            attempt = asyncio.create_task(asyncio.wait_for(sending, patience))
            try:
                while not (await asyncio.wait([attempt], timeout=self._seconds))[0]:
                    if head := await arrived():
                        return head
                if (error := attempt.exception()) is None:
                    return attempt.result()
            finally:
                attempt.cancel()
            if head := await arrived():
                return head
            failure = self._explain(where, error)
            status, is_transient = getattr(failure, "status", 0), getattr(failure, "is_transient", False)
            is_refused = status in (401, 403, 412, 501) or not (tries or is_transient)
            if is_refused or (tries and time.monotonic() > give_up_at):
                raise failure
            await asyncio.sleep(self._seconds * (_PAUSES[tries] if tries < len(_PAUSES) else 1))

    def _explain(self, where: str, error: BaseException) -> OSError:
        # s3fs turns the server's refusals into built-in errors, which do not tell a key from a bucket.
        response = getattr(error.__cause__, "response", None) or {}
        code = response.get("Error", {}).get("Code")
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        is_transient = status in (408, 429, 500, 502, 503, 504) or code in _BUSY | _GARBLED
        if code in ("NoSuchKey", "NoSuchVersion", "404"):
            return FileNotFoundError(errno.ENOENT, "No such object", where)
        if code == "NoSuchBucket":
            fault = "the bucket does not exist. Create it, or check its name and AWS_ENDPOINT_URL."
        elif status in (401, 403):
            fault = f"access is denied ({code}: {error}). Check the credentials and what they may do."
        elif code:
            fault = f"the server answered {code} ({str(error).rstrip('.')})."
        elif isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            fault = "found no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        elif isinstance(error, TimeoutError | exceptions.ReadTimeoutError | exceptions.ConnectTimeoutError):
            is_transient = True
            fault = (
                "the server did not answer in time. Check the network and AWS_ENDPOINT_URL, "
                f"or raise ONWARD_S3_TIMEOUT_SECONDS from {self._seconds:g}."
            )
        elif isinstance(error, _CUT_OFF):
            is_transient = True
            fault = f"the connection failed ({error}). Check the network and AWS_ENDPOINT_URL."
        else:
            fault = f"{type(error).__name__}: {' '.join(str(error).split())}"
        failure = S3Error(f"{where}: {fault}")
        failure.status, failure.is_transient = status, is_transient
        return failure


@cache
def _file_system(_pid: int, seconds: float, _settings: object) -> Any:
    """Shared, since making a client is slow. The other arguments only say when a new one is needed."""
    config = {
        "connect_timeout": seconds,
        "read_timeout": None,  # each request has its own deadline, and some take minutes to answer
        "retries": {"total_max_attempts": 1},
        # Many stores reject the newer checksum headers, and the manifest has checksums of its own.
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
        **fsspec.config.conf.get("s3", {}).get("config_kwargs", {}),
    }
    fs = S3FileSystem(
        asynchronous=True, skip_instance_cache=True, use_listings_cache=False, config_kwargs=config
    )
    fs.retries = 1
    return fs


@cache
def _loop(_pid: int) -> asyncio.AbstractEventLoop:
    """Not fsspec's own loop, which cannot serve a run that closes as the interpreter exits."""
    # A forked worker would share an epoll object, and could take the parent's sockets out of it.
    loop = asyncio.SelectorEventLoop(selectors.PollSelector())
    loop.set_default_executor(_ExecutorUntilExit())
    loop.set_exception_handler(lambda *_: None)  # callers get their errors; the rest is idle sockets at exit
    threading.Thread(target=loop.run_forever, name="onward-s3", daemon=True).start()
    return loop


class _ExecutorUntilExit(ThreadPoolExecutor):
    """Python shuts thread pools before `atexit` runs, and looking up a host name needs one."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        with suppress(RuntimeError):
            return super().submit(function, *args, **kwargs)
        done: Future[T] = Future()
        done.set_result(function(*args, **kwargs))
        return done
