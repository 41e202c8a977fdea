"""The objects under one prefix of a bucket. Nothing is cached: every answer comes from the server."""

import asyncio
import base64
import errno
import hashlib
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from onward.storage.folder import Pieces
from onward.storage.s3.connection import Connection, S3Error
from onward.storage.s3.versions import MARK, Versions, mark_of

PART_BYTES = 8 * 2**20
MAX_PARTS = 10_000
_PARTS_AT_ONCE = 4


class Entry(NamedTuple):
    size: int
    version: str


class Block(NamedTuple):
    data: bytes
    of: Entry


class Bucket:
    def __init__(self, name: str, prefix: str) -> None:
        self._name = name
        self._prefix = prefix
        self._connection = Connection()
        self.versions = Versions(self._call, self._key)

    def probe(self) -> None:
        """Unlike a request for one object, a listing says why it fails."""
        self._call("list_objects_v2", "", Prefix=self._directory(""), MaxKeys=1)

    def below(self, directory: str, deep: bool = False) -> list[str]:
        """Names relative to `directory`: of its children, or of every object under it."""
        # Consoles and mounts stand for a folder with an empty object whose key ends in a slash.
        return sorted(
            {name if deep else name.rstrip("/") for name in self.sizes_below(directory, deep)} - {""}
        )

    def sizes_below(self, directory: str, deep: bool) -> dict[str, int]:
        prefix = self._directory(directory)
        arguments = {"Prefix": prefix} if deep else {"Prefix": prefix, "Delimiter": "/"}
        sizes: dict[str, int] = {}
        while True:
            page = self._call("list_objects_v2", directory, **arguments)
            sizes |= {entry["Key"]: entry["Size"] for entry in page.get("Contents", ())}
            sizes |= {entry["Prefix"]: 0 for entry in page.get("CommonPrefixes", ())}
            if not page.get("IsTruncated"):
                return {key.removeprefix(prefix): size for key, size in sizes.items()}
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def entry(self, name: str) -> Entry | None:
        if self._key(name):
            with suppress(FileNotFoundError):
                head = self._call("head_object", name, Key=self._key(name))
                if head.get("ETag") != '""':  # as SeaweedFS answers for a folder in a versioned bucket
                    return Entry(head["ContentLength"], head.get("ETag", ""))
        return None

    def start_reading(self, name: str, start: int, length: int, version: str | None = None) -> Future[Block]:
        """Raises FileNotFoundError, through the future, once the object is no longer at `version`."""
        return self._connection.start(self._read(name, start, length, version))

    def put(self, name: str, pieces: Pieces, **condition: str) -> None:
        views = [memoryview(piece) for piece in pieces]
        answer = self._connection.start(self._put(name, views, condition)).result()
        self.versions.free_earlier(name, answer.get("VersionId"))

    def put_over(self, name: str, pieces: list[bytes], version: str | None) -> bool:
        """Write only if the object is still at `version`, or for None, still absent."""
        try:
            self.put(name, pieces, **({"IfNoneMatch": "*"} if version is None else {"IfMatch": version}))
        except FileNotFoundError:
            return False
        except S3Error as error:
            if error.status == 412:
                return False
            if error.status != 501:
                raise
            self.put(name, pieces)  # a store without conditional writes
        return True

    def copy(self, name: str, to: str) -> None:
        entry = self.entry(name)

        async def attempt() -> None:
            async with self._connection.deadline(entry.size if entry else 0):
                await self._connection.fs._cp_file(self._where(name), self._where(to))

        self._connection.start(self._connection.retried(self._where(name), attempt)).result()

    def delete(self, name: str) -> None:
        if not self.versions.delete(name):
            with suppress(FileNotFoundError):
                self._call("delete_object", name, Key=self._key(name))

    def abort_uploads(self, is_own: Callable[[str], bool]) -> None:
        """The parts of an upload that a kill cut short are billed, though no listing shows them."""
        page = self._call("list_multipart_uploads", "", Prefix=self._directory(""))
        for upload in page.get("Uploads", ()):
            if is_own(name := upload["Key"].removeprefix(self._directory(""))):
                self._call("abort_multipart_upload", name, Key=upload["Key"], UploadId=upload["UploadId"])

    async def _read(self, name: str, start: int, length: int, version: str | None) -> Block:
        connection = self._connection
        arguments = {"Key": self._key(name), "Range": f"bytes={start}-{start + length - 1}"}

        async def attempt() -> Block:
            answer = await connection.send("get_object", 0, Bucket=self._name, **arguments)
            try:
                async with connection.deadline(answer["ContentLength"]):
                    data = await answer["Body"].read()
            finally:
                answer["Body"].close()
            size = int(answer.get("ContentRange", "").rpartition("/")[2] or len(data))
            return Block(data, Entry(size, answer.get("ETag", "")))

        try:
            block = await connection.retried(self._where(name), attempt)
        except S3Error as error:
            if error.status != 416:  # the object is empty, or has shrunk
                raise
            head = await self._request("head_object", name, Key=self._key(name))
            block = Block(b"", Entry(0, head.get("ETag", "")))
        if version not in (None, block.of.version):
            raise FileNotFoundError(errno.ENOENT, "Replaced while it was being read", self._where(name))
        return block

    async def _put(self, name: str, views: list[memoryview], condition: dict[str, str]) -> Any:
        """The server's answer."""
        key, size = self._key(name), sum(view.nbytes for view in views)
        mark = {MARK: uuid.uuid4().hex}
        part_size = max(PART_BYTES, -(-size // MAX_PARTS))
        if size <= part_size:
            return await self._upload(
                "put_object", name, b"".join(views), Key=key, Metadata=mark, **condition
            )
        begun = await self._request("create_multipart_upload", name, Key=key, Metadata=mark)
        upload = {"Key": key, "UploadId": begun["UploadId"]}
        parts = enumerate(_cut(views, part_size), start=1)
        tags: dict[int, str] = {}

        async def send_parts() -> None:
            for number, part in parts:
                sent = await self._upload("upload_part", name, part, PartNumber=number, **upload)
                tags[number] = sent["ETag"]

        async def arrived() -> Any:
            with suppress(FileNotFoundError):
                head = await self._request("head_object", name, Key=key)
                if mark_of(head) == mark[MARK]:
                    return head
            return None

        senders = [asyncio.create_task(send_parts()) for _ in range(_PARTS_AT_ONCE)]
        try:
            await asyncio.gather(*senders)
            listed = {"Parts": [{"PartNumber": number, "ETag": tags[number]} for number in sorted(tags)]}
            return await self._connection.complete_upload(
                self._where(name),
                size,
                arrived,
                Bucket=self._name,
                MultipartUpload=listed,
                **upload,
                **condition,
            )
        except OSError:
            for sender in senders:
                sender.cancel()
            with suppress(OSError):
                await self._request("abort_multipart_upload", name, **upload)
            raise

    async def _upload(self, method: str, name: str, body: bytes, **arguments: Any) -> Any:
        # Without it, SeaweedFS takes a request that is cut after its headers for one with an empty body.
        digest = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
        return await self._request(method, name, len(body), Body=body, ContentMD5=digest, **arguments)

    async def _request(self, method: str, name: str, size: int = 0, /, **arguments: Any) -> Any:
        return await self._connection.retried(
            self._where(name), lambda: self._connection.send(method, size, Bucket=self._name, **arguments)
        )

    def _call(self, method: str, name: str, **arguments: Any) -> Any:
        return self._connection.start(self._request(method, name, **arguments)).result()

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}".removeprefix("/") if name else self._prefix

    def _directory(self, name: str) -> str:
        return f"{self._key(name)}/".removeprefix("/")

    def _where(self, name: str) -> str:
        return f"s3://{self._name}/{self._key(name)}"


def _cut(views: list[memoryview], size: int) -> Iterator[bytes]:
    """Parts of exactly `size` bytes but for the last, each copied only when its turn comes."""
    gathered: list[memoryview] = []
    room = size
    for view in views:
        while view.nbytes:
            taken = view.cast("B")[:room]
            gathered.append(taken)
            view, room = view.cast("B")[room:], room - len(taken)
            if not room:
                yield b"".join(gathered)
                gathered, room = [], size
    if gathered:
        yield b"".join(gathered)
