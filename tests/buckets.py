"""The SeaweedFS server that `.ci/run` starts, as an outsider would use it: with botocore alone."""

import os
import re
import socket
import threading
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import pytest

ENDPOINT = os.environ.get("ONWARD_TEST_S3_ENDPOINT")
BUCKET, VERSIONED = "onward-tests", "onward-versioned"
_CLOSED_PORT = "http://127.0.0.1:1"
_KEY, _SECRET = "onward", "not-a-secret"


def keep_to_loopback(monkeypatch):
    """No real endpoint, credentials or metadata address can be reached, whatever the user has set up."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "FSSPEC_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "FSSPEC_CONFIG_DIR"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", ENDPOINT or _CLOSED_PORT)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", _KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", _SECRET)


def new_place(monkeypatch):
    """An s3:// address that no test has used."""
    if not ENDPOINT:
        pytest.skip("needs the S3 server that .ci/run starts: ONWARD_TEST_S3_ENDPOINT is not set")
    keep_to_loopback(monkeypatch)
    client()
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


def new_versioned_place(monkeypatch):
    place = new_place(monkeypatch)
    s3 = client()
    with suppress(s3.exceptions.BucketAlreadyExists, s3.exceptions.BucketAlreadyOwnedByYou):
        s3.create_bucket(Bucket=VERSIONED)
    s3.put_bucket_versioning(Bucket=VERSIONED, VersioningConfiguration={"Status": "Enabled"})
    return place.replace(BUCKET, VERSIONED)


@cache
def client():
    from botocore.config import Config
    from botocore.session import Session

    config = Config(request_checksum_calculation="when_required", retries={"total_max_attempts": 8})
    s3 = Session().create_client("s3", endpoint_url=ENDPOINT, config=config)
    with suppress(s3.exceptions.BucketAlreadyExists, s3.exceptions.BucketAlreadyOwnedByYou):
        s3.create_bucket(Bucket=BUCKET)
    s3.put_object(Bucket=BUCKET, Key="ready", Body=b"x" * 4096)  # the first write waits for a volume
    return s3


def at(address):
    bucket, _, key = address.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def listing(place):
    prefix = f"{at(place)['Key']}/"
    pages = client().get_paginator("list_objects_v2").paginate(Bucket=at(place)["Bucket"], Prefix=prefix)
    return [entry["Key"].removeprefix(prefix) for page in pages for entry in page.get("Contents", ())]


def hidden(place):
    """What a listing does not show: by name, the contents of old versions, and None for a delete marker."""
    bucket, prefix, found = at(place)["Bucket"], f"{at(place)['Key']}/", {}
    for page in client().get_paginator("list_object_versions").paginate(Bucket=bucket, Prefix=prefix):
        for entry in page.get("DeleteMarkers", ()):
            found.setdefault(entry["Key"].removeprefix(prefix), []).append(None)
        for entry in page.get("Versions", ()):
            if not entry["IsLatest"]:
                try:
                    old = client().get_object(Bucket=bucket, Key=entry["Key"], VersionId=entry["VersionId"])
                except client().exceptions.ClientError as error:  # a live run may have freed it since
                    assert error.response["Error"]["Code"] in ("NoSuchKey", "NoSuchVersion")
                    continue
                found.setdefault(entry["Key"].removeprefix(prefix), []).append(old["Body"].read())
    return found


def get(address):
    return client().get_object(**at(address))["Body"].read()


def put(address, contents):
    client().put_object(**at(address), Body=contents)


def objects(place):
    return {name: get(f"{place}/{name}") for name in listing(place)}


def download(place, directory):
    for name, contents in objects(place).items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
    return directory


def upload(directory, place):
    for path in Path(directory).rglob("*"):
        if path.is_file():
            put(f"{place}/{path.relative_to(directory)}", path.read_bytes())


def refusal(status, code):
    body = f"<Error><Code>{code}</Code><Message>Refused.</Message></Error>"
    head = f"HTTP/1.1 {status} Refused\r\nConnection: close\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


class Relay:
    """Stands before the server. Once `is_silent`, it accepts connections and neither reads nor answers."""

    def __init__(self):
        self.is_silent = False
        self.answers_to_lose = 0
        """How many of the next writes reach the server and then have their connection cut."""
        self.bodies_to_lose = 0
        """How many of the next writes end after their headers, as when the sender is killed just then."""
        self.write_pattern = rb"PUT /"
        """How the requests begin that count as writes."""
        self.intercept = None
        """Gets each write and its sender's socket, and returns what the server is to get."""
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        for end in self._sockets:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                self._sockets.append(near)
                if not self.is_silent:
                    far = socket.create_connection(("127.0.0.1", urlsplit(ENDPOINT).port))
                    self._sockets.append(far)
                    is_doomed = threading.Event()
                    for ends in ((near, far), (far, near)):
                        threading.Thread(target=self._pass_on, args=(*ends, is_doomed), daemon=True).start()

    def _pass_on(self, source, target, is_doomed):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**16):
                if self.is_silent:
                    return
                is_write = re.match(self.write_pattern, data)
                if is_write and self.intercept:
                    data = self.intercept(data, source)
                if is_write and self.bodies_to_lose:
                    self.bodies_to_lose -= 1
                    target.sendall(b"".join(data.partition(b"\r\n\r\n")[:2]))
                    target.shutdown(socket.SHUT_WR)
                    return
                if is_write and self.answers_to_lose:
                    self.answers_to_lose -= 1
                    is_doomed.set()
                if is_doomed.is_set() and b"HTTP/1.1 200" in data:
                    break
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)
