import errno
import os
import random
from pathlib import Path

import pytest

from onward.storage import pages
from onward.storage.folder import Folder


def refuse(code):
    raise OSError(code, os.strerror(code))


@pytest.fixture
def pieces(monkeypatch):
    monkeypatch.setattr(pages, "_BLOCK", 8192)
    return [memoryview(random.Random(size).randbytes(size)) for size in (5, 0, 8187, 40_000, 8192, 3)]


@pytest.mark.skipif(not pages._DIRECT, reason="needs direct writes")
@pytest.mark.parametrize("third", ["whole", "short", "unsupported"])
def test_a_large_file_is_whole_however_its_direct_writes_go(monkeypatch, pieces, third):
    calls, write = [], os.write

    def direct_write(descriptor, block):
        calls.append(len(block))
        if len(calls) == 3 and third == "unsupported":
            refuse(errno.EINVAL)
        return write(descriptor, block[:4096] if len(calls) == 3 and third == "short" else block)

    monkeypatch.setattr(os, "write", direct_write)
    Folder("run").write("file", pieces)

    assert Path("run/file").read_bytes() == b"".join(pieces)
    assert len(calls) <= (6 if third == "whole" else 3)  # none on a file system without them


@pytest.mark.skipif(not pages._DIRECT, reason="needs direct writes")
def test_a_full_disk_is_no_reason_to_try_another_way(monkeypatch, pieces):
    monkeypatch.setattr(pages.fcntl, "fcntl", lambda *_: 0)
    monkeypatch.setattr(os, "write", lambda *_: refuse(errno.ENOSPC))

    with pytest.raises(OSError, match="No space"):
        Folder("run").write("file", pieces)

    assert not os.listdir("run")
