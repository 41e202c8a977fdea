"""The objects under one prefix of a bucket. Nothing is cached: every answer comes from the server."""

import asyncio
import base64
import errno
import hashlib
import io
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from onward.errors import OnwardError
from onward.storage.interface import Pieces, Storage
from onward.storage.s3.connection import Connection, S3Error
from onward.storage.s3.reader import Block, Entry, ObjectReader
from onward.storage.s3.versions import MARK, Versions, mark_of

PART_BYTES = 8 * 2**20
MAX_PARTS = 10_000
_PARTS_AT_ONCE = 4


class S3Storage(Storage):
    """Stores files as objects at s3://bucket/path. Making one checks that the bucket can be listed."""

    def __init__(self, address: str) -> None:
        parts = address.removeprefix("s3://").split("/")
        if not parts[0] or {".", ".."} & set(parts):
            raise OnwardError(f"{address} is not of the form s3://bucket/path, with no . or .. in it.")
        self._name, *path = filter(None, parts)
        self._prefix = "/".join(path)
        self.key = "/".join(["s3:/", self._name, *path])
        self._connection = Connection()
        self._versions = Versions(self._call, self._key)
        self._probe(address)

    def list(self, directory: str) -> Iterable[str]:
        # Consoles and mounts stand for a folder with an empty object whose key ends in a slash.
        return {name.rstrip("/") for name in self._sizes(directory, Delimiter="/")} - {""}

    def walk(self, directory: str) -> dict[str, int]:
        return {name: size for name, size in self._sizes(directory).items() if name}

    def size(self, name: str) -> int | None:
        entry = self._entry(name)
        return entry.size if entry else None

    def open(self, name: str) -> io.BufferedIOBase:
        return io.BufferedReader(ObjectReader(lambda *span: self._connection.start(self._read(name, *span))))

    def open_range(self, name: str, start: int, length: int) -> io.BufferedIOBase:
        reader = ObjectReader(lambda *span: self._connection.start(self._read(name, *span)), start, length)
        return io.BufferedReader(reader)

    def read_range(self, name: str, start: int, length: int) -> bytes:
        return self._connection.start(self._read(name, start, length, None)).result().data

    def put(self, name: str, pieces: Pieces, **condition: str) -> None:
        views = [memoryview(piece) for piece in pieces]
        answer = self._connection.start(self._put(name, views, condition)).result()
        self._versions.free_earlier(name, answer.get("VersionId"))

    def put_if(self, name: str, data: bytes, condition: Callable[[], bool]) -> bool:
        entry = self._entry(name)
        if not condition():
            return False
        try:
            self.put(name, [data], **({"IfMatch": entry.version} if entry else {"IfNoneMatch": "*"}))
        except FileNotFoundError:
            return False
        except S3Error as error:
            if error.status == 412:
                return False
            if error.status != 501:
                raise
            self.put(name, [data])  # a store without conditional writes
        return True

    def delete(self, name: str) -> None:
        if not self._versions.delete(name):
            with suppress(FileNotFoundError):
                self._call("delete_object", name, Key=self._key(name))

    def move(self, directory: str, to: str, guard: Callable[[], None]) -> None:
        """Copy everything before deleting anything, so that a kill leaves at worst a second copy."""
        sizes = self.walk(directory)
        for file, size in sizes.items():
            if not file.endswith("/"):
                self._connection.start(self._copy(f"{directory}/{file}", f"{to}/{file}", size)).result()
        guard()
        for file in sorted(sizes):
            self.delete(f"{directory}/{file}")
        self.delete(directory)

    def free_old_versions(self, say: Callable[[str], None]) -> None:
        self._versions.start_freeing(say)

    def abort_uploads(self, is_own: Callable[[str], bool]) -> None:
        """Abort open uploads, whose parts are billed although no listing of objects shows them."""
        page = self._call("list_multipart_uploads", "", Prefix=self._directory(""))
        for upload in page.get("Uploads", ()):
            if is_own(name := upload["Key"].removeprefix(self._directory(""))):
                self._call("abort_multipart_upload", name, Key=upload["Key"], UploadId=upload["UploadId"])

    def _probe(self, address: str) -> None:
        """Ask for a listing, which says why it fails, unlike a request for one object."""
        try:
            self._call("list_objects_v2", "", Prefix=self._directory(""), MaxKeys=1)
        except S3Error as error:  # this early, a refusal means that the address or the set-up is wrong
            raise (error if error.is_transient else OnwardError(str(error))) from None
        except FileNotFoundError:
            raise OnwardError(f"{address}: the server does not speak S3. Check AWS_ENDPOINT_URL.") from None

    def _sizes(self, directory: str, **arguments: str) -> dict[str, int]:
        prefix = self._directory(directory)
        sizes: dict[str, int] = {}
        while True:
            page = self._call("list_objects_v2", directory, Prefix=prefix, **arguments)
            sizes |= {entry["Key"]: entry["Size"] for entry in page.get("Contents", ())}
            sizes |= {entry["Prefix"]: 0 for entry in page.get("CommonPrefixes", ())}
            if not page.get("IsTruncated"):
                return {key.removeprefix(prefix): size for key, size in sizes.items()}
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def _entry(self, name: str) -> Entry | None:
        if self._key(name):
            with suppress(FileNotFoundError):
                head = self._call("head_object", name, Key=self._key(name))
                if head.get("ETag") != '""':  # as SeaweedFS answers for a folder in a versioned bucket
                    return Entry(head["ContentLength"], head.get("ETag", ""))
        return None

    async def _copy(self, name: str, to: str, size: int) -> None:
        source, target = self._where(name), self._where(to)
        await self._connection.retried(source, lambda: self._connection.copy(source, target, size))

    async def _read(self, name: str, start: int, length: int, version: str | None) -> Block:
        """Read a range. Raise FileNotFoundError if the object is no longer at `version`."""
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

    async def _put(self, name: str, views: Sequence[memoryview], condition: dict[str, str]) -> Any:
        """Upload an object, in parts if it is large, and return the server's answer."""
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


def _cut(views: Sequence[memoryview], size: int) -> Iterator[bytes]:
    """Cut into parts of exactly `size` bytes but for the last, and copy each only when its turn comes."""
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
