"""Run folders in a bucket, against a real server."""

import asyncio
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import tracemalloc
from contextlib import suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import buckets
import internals
import onward
import processes
from buckets import Relay, at, client, download, get, hidden, listing, objects, put, refusal, upload
from commands import cli
from onward.metrics.jsonl import to_line
from onward.storage.folder import open_folder
from onward.storage.lock import Lock
from onward.tools.log_search import last_rows, open_log
from processes import call, die
from runs import assert_same_run, contents, events, metrics, saved, starts, tensors

MiB = 2**20
LOGS = ["metrics.jsonl", "events.jsonl"]


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, tmp_path):
    buckets.keep_to_loopback(monkeypatch)
    monkeypatch.setenv("ONWARD_LEASE_SECONDS", "1")
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))


@pytest.fixture
def place(monkeypatch):
    return buckets.new_place(monkeypatch)


@pytest.fixture
def versioned(monkeypatch):
    return buckets.new_versioned_place(monkeypatch)


@pytest.fixture
def relay(monkeypatch):
    relay = Relay()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.port}")
    yield relay
    relay.close()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    if buckets.ENDPOINT:
        call(train, str(folder)).ok()
    return folder


def train(folder, kill_at=None, workers=0):
    """`kill_at` is a step, or the end of the key whose upload is fatal. The run is left to close at exit."""
    tempfile.tempdir = None
    onward.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.BatchNorm1d(8), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    data = torch.randn(40, 4)
    if isinstance(kill_at, str):
        die_before("put_object", kill_at)
    run = onward.Run(folder, save_every=4, keep=2, model=model, optimizer=optimizer)
    for inputs in run.batches(data, batch_size=8, epochs=4, workers=workers):
        loss = model(inputs).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(loss=loss)
        if run.step + 1 == 4:
            run.keep("best")
        if run.step + 1 == kill_at:
            internals.wait_for_save(run)
            die()


def watched(on_request):
    """A `Connection.send` that first shows each request to `on_request(method, arguments)`."""
    from onward.storage.s3.connection import Connection

    send = Connection.send

    def watching(self, method, size=0, **arguments):
        on_request(method, arguments)
        return send(self, method, size, **arguments)

    return Connection, "send", watching


def die_before(fatal, key):
    setattr(*watched(lambda method, sent: method == fatal and sent["Key"].endswith(key) and die()))


@pytest.fixture
def requests(monkeypatch):
    """The method, key and size of each request that this process makes."""
    made = []

    def note(method, sent):
        made.append((method, sent.get("Key"), len(sent.get("Body", b""))))

    monkeypatch.setattr(*watched(note))
    return made


def commands(*lines):
    """The exit status of each of several commands, in one process, since loading s3fs is slow."""
    statuses = []
    for line in lines:
        with pytest.raises(SystemExit) as leaving:
            processes.command(*line)
        statuses.append(leaving.value.code)
    return statuses


def every_reader(place):
    return [("status", place), ("check", place), ("diff", place, place), ("export", place, "--out", "out")]


def board_steps(folder):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    accumulator = EventAccumulator(str(Path(folder, "tensorboard")))
    accumulator.Reload()
    return [event.step for event in accumulator.Tensors("train/loss")]


@pytest.mark.slow
def test_an_own_loop_killed_between_and_inside_saves_equals_a_local_run(place, whole):
    call(train, place, 7, workers=2).killed()
    call(train, place, "step-00000012/manifest.json").killed()  # the log in the bucket is now ahead
    call(train, place, "step-00000016/optimizer.safetensors").killed()
    assert len(list(Path("scratch").glob("onward-logs-*"))) == 1
    resuming, verified = call(train, place, workers=2).ok().err.splitlines()
    assert resuming == f"{place}: resuming from step 12."
    assert verified.startswith(f"{place}: verified. Computed again, steps 13 to 15")

    download(place, "copy")
    assert starts("copy") == [0, 4, 8, 12]
    assert_same_run("copy", whole)
    assert saved("copy") == saved(whole) == [4, 16, 20]
    assert board_steps("copy") == list(range(1, 21))
    names = [name for name in listing(place) if not name.startswith("tensorboard/")]
    local = [str(path.relative_to(whole)) for path in contents(whole) if path.parent.name != "tensorboard"]
    assert set(names) ^ set(local) == {"pieces/index.json", ".lock"}
    assert not list(Path("scratch").glob("onward-logs-*"))


@pytest.mark.slow
def test_several_processes_share_the_writing_and_another_number_goes_on(place):
    from trainer.toy import train as train_task

    options = {"slices": 3, "steps": 12}
    call(train_task, "local", **options).ok()
    processes.together(3, train_task, place, ("step", 8), **options).killed()
    processes.together(2, train_task, place, **options).ok()

    download(place, "copy")
    assert starts("copy") == [0, 7]
    assert any(".p2." in name for name in listing(place))
    assert_same_run("copy", "local")


@pytest.mark.slow
def test_the_trainer_killed_twice_equals_a_local_run_and_every_command_reads_it(place):
    settings = ["digits", "steps=12", "checkpoint.every=4", "log.every=1"]

    def train_until(key):
        die_before("put_object", key)
        processes.command("train", *settings, f"dir={place}/run")

    processes.onward("train", *settings, "dir=whole").ok()
    call(train_until, "step-00000008/unfinished").killed()
    call(train_until, "step-00000012/manifest.json").killed()
    outcome = call(
        commands,
        ("train", f"{place}/run"),
        ("status", f"{place}/run", "--json"),
        ("status", place),
        ("check", f"{place}/run"),
        ("diff", f"{place}/run", "whole"),
        ("export", f"{place}/run", "--out", "remote"),
        ("export", "whole", "--out", "local"),
    ).ok()

    assert outcome.value == [0] * 7, outcome.err
    assert starts(download(f"{place}/run", "copy")) == [0, 4, 8]
    assert_same_run("copy", "whole")
    status = json.JSONDecoder().raw_decode(outcome.out[outcome.out.index("{\n") :])[0]
    assert (status["step"], status["state"], status["metrics"]["train"]["step"]) == (12, "finished", 12)
    assert Path("remote/model.safetensors").read_bytes() == Path("local/model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_killed_run_is_reported_replayed_and_forked_within_its_bucket(place):
    settings = ["digits", "steps=12", "checkpoint.every=4", "log.every=1"]
    run, new = f"{place}/run", f"{place}/new"

    def train_until(key):
        die_before("put_object", key)
        processes.command("train", *settings, f"dir={run}")

    processes.onward("train", *settings, "dir=whole").ok()
    call(train_until, "step-00000012/unfinished").killed()
    outcome = call(
        commands,
        ("replay", run, "--step", "6"),
        ("fork", run, new, "--checkpoint", "4"),
        ("train", new),
        ("diff", new, "whole"),
        ("report", place, "--out", "report.html"),
    ).ok()

    assert outcome.value == [0] * 5, outcome.err
    assert "from checkpoint 4" in outcome.out and "Confirmed" in outcome.out and "on 2 runs" in outcome.out
    status = json.loads(processes.onward("status", new, "--json").out)
    assert status["bytes"] == sum(map(len, contents(download(new, "copy")).values()))


@pytest.mark.slow
def test_a_damaged_checkpoint_is_set_aside_and_the_log_goes_back_with_the_run(place, whole):
    call(train, place, 15).killed()
    name = "step-00000012/model.safetensors"
    flipped = bytearray(get(f"{place}/checkpoints/{name}"))
    flipped[-1] ^= 1
    put(f"{place}/checkpoints/{name}", bytes(flipped))
    assert "Damaged checkpoint" in call(train, place, "step-00000012/unfinished").killed().err
    call(train, place).ok()

    assert get(f"{place}/damaged/{name}") == flipped
    assert_same_run(download(place, "copy"), whole)
    assert not events("copy", "inexact")


@pytest.mark.slow
def test_a_killed_run_can_be_copied_to_and_from_a_bucket(place, whole):
    call(train, "here", 7).killed()
    upload("here", place)
    call(train, place, 15).killed()
    before = contents(download(place, "back"))
    assert json.loads(processes.onward("status", "back", "--json").out)["metrics"]["train"]["step"] == 12
    assert contents("back") == before
    call(train, "back", 19).killed()
    upload("back", place)  # over the pieces that are still there
    call(train, place).ok()

    assert starts(download(place, "copy")) == [0, 4, 12, 16]
    assert_same_run("copy", whole)
    assert board_steps("copy") == list(range(1, 21))


@pytest.mark.slow
def test_a_run_that_closes_as_python_exits_still_reaches_a_server_known_by_name(place, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", buckets.ENDPOINT.replace("127.0.0.1", "localhost"))
    script = f"""
import atexit
from onward.storage.folder import open_folder
folder = open_folder({place!r})
atexit.register(folder.write, "late", [bytes(20 * 2**20)])
"""
    outcome = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)

    assert (outcome.returncode, outcome.stderr) == (0, "")
    assert get(f"{place}/late") == bytes(20 * MiB)


def append(folder, text, log=LOGS[0]):
    with open(folder.local / log, "ab") as file:
        file.write(text)


def fetched(place):
    folder = open_folder(place)
    folder.fetch_logs()
    return (folder.local / LOGS[0]).read_bytes()


@pytest.mark.slow
def test_a_long_log_goes_up_a_few_times_at_most_and_stays_in_few_pieces(place, requests, monkeypatch):
    monkeypatch.setattr("onward.storage.log_uploads._MERGED_AT_ONCE", 3)
    folder = open_folder(place)
    rows = [b"%099d\n" % number for number in range(80)]
    for row in rows:
        append(folder, row)
        folder.sync_logs(LOGS[:1])

    sent = sum(size for method, key, size in requests if method == "put_object" and "index" not in key)
    assert sent <= 4 * len(b"".join(rows))
    assert len(listing(f"{place}/pieces")) == 1 + 8  # the index, and two each of 27, 9, 3 and 1 rows
    assert fetched(place) == b"".join(rows)


@pytest.mark.slow
@pytest.mark.parametrize("kept", [b"a", b"abc"], ids=["inside the whole file", "inside a piece"])
def test_wherever_a_log_that_was_cut_back_is_interrupted_no_stale_piece_wins(place, monkeypatch, kept):
    writes_left = [1000]

    def fail_when_due(method, _):
        writes_left[0] -= method in ("put_object", "delete_object")
        if writes_left[0] < 0:
            raise OSError("killed")

    monkeypatch.setattr(*watched(fail_when_due))
    for writes in count():
        run = f"{place}/{writes}"
        put(f"{run}/metrics.jsonl", b"ab")
        first = open_folder(run)
        first.fetch_logs()
        for text in (b"cd", b"ef"):
            append(first, text)
            first.sync_logs(LOGS[:1])
        second = open_folder(run)
        second.fetch_logs()
        (second.local / LOGS[0]).write_bytes(kept + b"X")

        writes_left[0], possible = writes, [b"abcdef", kept + b"X"]
        try:
            second.sync_logs(LOGS[:1])
            possible.pop(0)
            second.close_logs()
        except OSError:
            writes_left[0] = 1000
            assert fetched(run) in possible
        else:
            break
    assert writes >= 6
    assert objects(run) == {"metrics.jsonl": kept + b"X", "pieces/index.json": b"{}\n"}


@pytest.mark.parametrize("woken_in", ["sync_logs", "close_logs"])
def test_a_writer_paused_just_after_checking_its_lease_cannot_overwrite_its_successor(place, woken_in):
    paused, successor = open_folder(place), open_folder(place)
    append(paused, b"a")
    paused.sync_logs(LOGS[:1])
    checks = count(1)
    last_check = 2 if woken_in == "sync_logs" else 1

    def holds():
        if (check := next(checks)) == last_check:
            successor.fetch_logs()
            append(successor, b"b")
            successor.sync_logs(LOGS[:1])
            successor.close_logs()
        return check <= last_check

    paused.holder = SimpleNamespace(holds=holds)
    if woken_in == "sync_logs":
        append(paused, b"stale")
        paused.sync_logs(LOGS[:1])
    else:
        paused.close_logs()

    assert fetched(place) == b"ab"


def test_a_fetch_that_fails_half_way_never_goes_back_up(place, monkeypatch):
    first, second = open_folder(place), open_folder(place)
    for text in (b"a", b"b"):
        append(first, text, LOGS[1])
        first.sync_logs(LOGS[1:])
    before, reads = objects(place), count(1)

    def fail_at_the_second_piece(method, _):
        if method == "get_object" and next(reads) == 3:
            raise OSError("lost")

    monkeypatch.setattr(*watched(fail_at_the_second_piece))
    with pytest.raises(OSError, match="lost"):
        second.fetch_logs()
    second.share_events()

    assert (second.local / LOGS[1]).read_bytes() == b"a"
    assert objects(place) == before


@pytest.mark.parametrize(
    "index",
    [
        {"../outside": [["pieces/" + "0" * 32, 4, 0, ""]]},
        {"metrics.jsonl": [["../secret", 4, 0, ""]]},
        {"metrics.jsonl": [["metrics.jsonl", -1, 0, ""]]},
        {"metrics.jsonl": 3},
        [],
    ],
    ids=str,
)
def test_a_hostile_index_is_ignored(index):
    folder = open_folder("run")
    for name in ("metrics.jsonl", "pieces/" + "0" * 32):
        folder.write(name, [b"kept"])
    folder.write("pieces/index.json", [json.dumps(index).encode()])
    Path("secret").write_text("1234")

    assert fetched("run") == b"kept"
    assert not list(Path().rglob("outside"))


@pytest.mark.slow
def test_a_large_file_goes_up_in_parts_with_no_second_copy(place, requests, monkeypatch):
    monkeypatch.setattr("onward.storage.s3.storage.PART_BYTES", 5 * MiB)
    data = memoryview(random.Random(0).randbytes(81 * MiB))
    folder = open_folder(place)
    tracemalloc.start()
    folder.write("large", [data[:3], b"", data[3 : 7 * MiB], data[7 * MiB :]])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert sorted(size for method, _, size in requests if method == "upload_part") == [MiB] + [5 * MiB] * 16
    assert peak < len(data) * 0.6
    assert not list(folder.local.iterdir())
    assert folder.read("large") == data.obj

    requests.clear()
    monkeypatch.setattr("onward.storage.s3.storage.MAX_PARTS", 2)
    folder.write("large", [data[: 12 * MiB + 1]])
    assert [size for method, _, size in requests if method == "upload_part"] == [6 * MiB + 1, 6 * MiB]


@pytest.mark.slow
def test_a_kill_during_a_multipart_upload_leaves_no_parts_and_a_restore_reads_in_blocks(place):
    def train_wide(folder, is_killed=False):
        onward.seed(0)
        reads = []
        model = nn.ModuleList([nn.Linear(2000, 2000), *(nn.BatchNorm1d(4) for _ in range(100))])
        if is_killed:
            die_before("complete_multipart_upload", "step-00000001/model.safetensors")
        elif folder != "whole":
            setattr(*watched(lambda method, sent: method == "get_object" and reads.append(sent["Key"])))
        with onward.Run(folder, save_every=1, model=model) as run:
            for _ in run.batches(steps=1):
                model[0].weight.data.normal_()
        return sum(key.endswith("model.safetensors") for key in reads)

    def open_uploads():
        found = client().list_multipart_uploads(Bucket=buckets.BUCKET, Prefix=at(place)["Key"])
        return found.get("Uploads", [])

    call(train_wide, "whole").ok()
    call(train_wide, place, is_killed=True).killed()
    assert open_uploads()
    for name in ("metrics.jsonl", "checkpoints/users.tar"):
        client().create_multipart_upload(**at(f"{place}/{name}"))

    assert call(train_wide, place).ok().value == 3  # the header, and two blocks
    assert [upload["Key"].rpartition("/")[2] for upload in open_uploads()] == ["users.tar"]
    assert tensors(download(place, "copy")) == tensors("whole")


def test_a_folder_in_a_bucket_behaves_like_one_on_disk(place):
    def use(folder):
        for name, text in {"a/b/c": b"123", "a/empty": b"", "ab": b"4", "a b+é/%?#": b"5"}.items():
            folder.write(name, [text])
        seen = [folder.names(), folder.names("a"), folder.names("ab"), folder.names("missing")]
        seen += [folder.size(name) for name in ("", "a", "a/b/c", "a/empty", "missing")]
        seen += [folder.read("a/empty"), folder.read("a b+é/%?#"), folder.read_if_there("missing")]
        seen += [folder.swap("ab", old, b"6") for old in (None, b"5", b"4")] + [folder.swap("new", None, b"")]
        folder.move("a", "moved/a")
        seen += [folder.size("a/empty"), folder.read("moved/a/b/c"), folder.read("ab")]
        for name in ("moved", "ab", "missing"):
            folder.remove(name)
        return [*seen, folder.size("moved/a/b/c"), folder.size("ab")]

    assert use(open_folder(Path(place))) == use(open_folder("local"))
    assert open_folder(f"{place}//").key == open_folder(place).key


def test_a_write_whose_answer_is_lost_is_tried_again(place, relay, monkeypatch):
    monkeypatch.setenv("ONWARD_S3_TIMEOUT_SECONDS", "3")
    folder = open_folder(place)
    append(folder, b"row\n")
    relay.answers_to_lose = 1
    assert folder.swap("lease", None, b"mine")
    assert not relay.answers_to_lose
    relay.answers_to_lose = 2
    folder.sync_logs(LOGS[:1])

    assert not relay.answers_to_lose
    assert fetched(place) == b"row\n"


@pytest.mark.slow
def test_a_write_that_ends_after_its_headers_leaves_the_old_contents(place, relay, monkeypatch):
    monkeypatch.setenv("ONWARD_S3_TIMEOUT_SECONDS", "3")
    folder = open_folder(place)
    folder.write("file", [b"old"])
    relay.bodies_to_lose = 100
    for write in (lambda: folder.write("file", [b"new"]), lambda: folder.swap("file", b"old", b"new")):
        with suppress(OSError):
            write()
        assert get(f"{place}/file") == b"old"


@pytest.mark.slow
def test_a_write_whose_body_is_lost_is_tried_again(place, relay, monkeypatch):
    monkeypatch.setenv("ONWARD_S3_TIMEOUT_SECONDS", "3")
    relay.bodies_to_lose = 1
    open_folder(place).write("file", [b"whole"])

    assert (relay.bodies_to_lose, get(f"{place}/file")) == (0, b"whole")


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["bodies_to_lose", "answers_to_lose"])
@pytest.mark.parametrize("write", [rb"POST \S+uploads", rb"PUT \S+partNumber", rb"POST \S+uploadId"])
def test_each_request_of_an_upload_in_parts_is_tried_again(place, relay, monkeypatch, write, loss):
    monkeypatch.setenv("ONWARD_S3_TIMEOUT_SECONDS", "3")
    data = random.Random(0).randbytes(9 * MiB)
    relay.write_pattern = write
    setattr(relay, loss, 1)
    open_folder(place).write("large", [data])

    assert getattr(relay, loss) == 0
    assert get(f"{place}/large") == data


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["slow", "cut and slow", "silent", "denied"])
def test_the_parts_are_waited_for_while_a_live_server_joins_them(place, relay, monkeypatch, fault):
    def join_parts(request, sender):
        while not request.endswith(b"</CompleteMultipartUpload>"):
            request += sender.recv(2**16)
        tries.append(time.monotonic())
        if fault == "silent":
            relay.is_silent = True
            return b""
        if fault == "denied" or len(tries) > 1:
            sender.sendall(
                refusal(403, "AccessDenied") if fault == "denied" else refusal(404, "NoSuchUpload")
            )
            return b""
        if fault == "cut and slow":  # as a proxy does to an idle connection
            sender.shutdown(socket.SHUT_WR)
        time.sleep(1)
        return request

    monkeypatch.setenv("ONWARD_S3_TIMEOUT_SECONDS", "0.2")
    monkeypatch.setattr("onward.storage.s3.storage.S3Storage._probe", lambda *_: None)
    # Only the joining, and a silent server, get so little time.
    monkeypatch.setattr(
        "onward.storage.s3.connection.Connection.deadline",
        lambda *_: asyncio.timeout(0.05 if relay.is_silent else 20),
    )
    folder, tries, data = open_folder(place), [], random.Random(0).randbytes(9 * MiB)
    folder.write("large", [bytes(len(data))])  # must not be taken for the new one
    relay.write_pattern, relay.intercept = rb"POST \S+uploadId", join_parts

    if "slow" in fault:
        folder.write("large", [data])
        assert get(f"{place}/large") == data
    else:
        with pytest.raises(OSError, match="is denied" if fault == "denied" else "did not answer in time"):
            folder.write("large", [data])
        assert time.monotonic() - tries[0] < 4  # it would wait 6 s for a live one
    assert (len(tries) > 1) == (fault == "cut and slow")


@pytest.mark.slow
def test_a_killed_run_leaves_no_old_versions_in_a_versioned_bucket(versioned, whole):
    call(train, versioned, "step-00000012/manifest.json").killed()
    assert call(train, versioned).ok().err.startswith(f"{versioned}: resuming from step 8.\n")

    assert hidden(versioned) == {}
    assert open_folder(versioned).names("checkpoints") == open_folder(whole).names("checkpoints")
    assert_same_run(download(versioned, "copy"), whole)


def test_only_versions_that_a_runs_writer_made_and_replaced_are_freed(versioned):
    folder, export = open_folder(f"{versioned}/run"), open_folder(f"{versioned}/run-export")
    for name in ("edited", "deleted", "file.copy", "file.copy"):
        folder.write(name, [b"1"])
    for name in ("edited", "theirs"):
        put(f"{versioned}/run/{name}", b"user's")
    client().delete_object(**at(f"{versioned}/run/deleted"))

    lock = Lock(folder, pytest.fail)
    for text in (b"2", bytes(9 * MiB), b"3"):
        for name in ("edited", "deleted", "file"):
            folder.write(name, [text[: None if name == "file" else 1]])
        export.write("file", [text[:1]])
    assert "file" not in hidden(f"{versioned}/run")
    for name in ("edited", "theirs", "file", "missing"):
        folder.remove(name)
    lock.release()

    left = hidden(versioned)
    assert {None, b"1"} <= set(left.pop("run/deleted"))
    assert left == {
        "run/edited": [None, b"user's", b"1"],
        "run/theirs": [None, b"user's"],
        "run/file.copy": [b"1"],
        "run-export/file": [b"\0", b"2"],
    }
    assert objects(f"{versioned}/run") == {"deleted": b"3", "file.copy": b"1"}


@pytest.mark.slow
@pytest.mark.parametrize("denied", [rb"GET \S+versions", rb"HEAD \S+versionId", rb"DELETE \S+versionId"])
@pytest.mark.parametrize("first", ["remove", "write"])
def test_a_writer_that_may_not_free_versions_says_so_once_and_goes_on(versioned, relay, denied, first):
    def deny(request, sender):
        answer = refusal(403, "AccessDenied")
        sender.sendall(answer.partition(b"<")[0] if request.startswith(b"HEAD") else answer)
        return b""

    folder, said = open_folder(versioned), []
    for name in ("remove", "write"):
        folder.write(name, [b"old"])
    relay.write_pattern, relay.intercept = denied, deny
    folder.hold(SimpleNamespace(guard=lambda: None), said.append)
    for action in sorted(("remove", "write"), key=lambda action: action != first):
        folder.remove("remove") if action == "remove" else folder.write("write", [b"new"])

    assert objects(versioned) == {"write": b"new"}
    assert len(said) == 1 and "s3:DeleteObjectVersion" in said[0]


@pytest.mark.slow
@pytest.mark.parametrize("is_closed", [False, True], ids=["in pieces", "whole"])
def test_status_reads_little_of_a_long_log(place, monkeypatch, is_closed):
    from onward.storage.s3.storage import S3Storage

    async def counted(*arguments):
        block = await read(*arguments)
        sizes.append(len(block.data))
        return block

    if not is_closed:
        monkeypatch.setattr("onward.storage.folder.Folder.close_logs", lambda _: None)
    with onward.Run(place, save_every=300, keep=2, model=nn.Linear(2, 1)) as run:
        for step in run.batches(steps=900):
            run.log(note="x" * 4000)
            if step == 99:
                run.log("valid", loss=0.5)
                run.keep("best")
    read, sizes = S3Storage._read, []
    monkeypatch.setattr(S3Storage, "_read", counted)
    status = json.loads(cli("status", place, "--json"))

    assert (get(f"{place}/pieces/index.json") == b"{}\n") == is_closed
    assert status["best"] == {"step": 100, "valid": {"loss": 0.5}}
    assert status["metrics"]["train"]["step"] == 900
    assert sum(sizes) < MiB / 2 < status["bytes"] / 6


def test_a_log_is_read_while_its_pieces_are_merged_away(place):
    writer, rows = open_folder(place), [{"step": step} for step in range(3)]
    for row in rows:
        append(writer, to_line(row))
        writer.sync_logs(LOGS[:1])
    with open_log(open_folder(place), LOGS[0]) as log:
        writer.close_logs()
        assert last_rows(log, 2 * len(to_line(rows[0])) + 3) == rows[1:]


@pytest.mark.slow
def test_an_upload_that_the_server_stops_reading_fails_in_the_stated_time(place, relay, monkeypatch):
    monkeypatch.setenv("ONWARD_S3_TIMEOUT_SECONDS", "0.2")
    monkeypatch.setattr("onward.storage.s3.storage.S3Storage._probe", lambda *_: None)
    folder = open_folder(place)
    relay.is_silent = True
    began = time.monotonic()
    with pytest.raises(OSError, match="did not answer in time"):
        folder.write("large", [bytes(8 * MiB)])

    assert 15 * 0.2 < time.monotonic() - began < 16 * 0.2 + 3


@pytest.mark.slow
def test_a_server_that_falls_silent_stops_the_run_and_costs_no_checkpoint(place, relay, monkeypatch):
    def train_on():
        with onward.Run(place, save_every=1, keep=100, model=nn.Linear(2, 2)) as run:
            internals.set_storage_timeout(run, 0.3)  # a first request is slower than that
            for _ in run.batches(steps=10**6):
                run.log(loss=1)

    process = processes.Process(train_on)
    process.wait_until(lambda: "checkpoints/step-00000001/manifest.json" in listing(place))
    relay.is_silent = True
    outcome = process.wait()

    assert outcome.status == 1
    assert "did not answer in time" in outcome.err
    assert "Traceback" not in outcome.err
    assert saved(download(place, "copy"))[:2] == [0, 1]


@pytest.mark.slow
def test_every_command_explains_a_silent_server(relay, monkeypatch):
    monkeypatch.setenv("ONWARD_S3_TIMEOUT_SECONDS", "0.05")
    relay.is_silent = True
    outcome = call(commands, *every_reader("s3://bucket/run")).ok()

    assert outcome.value == [1] * 4
    assert outcome.err.count("s3://bucket/run: the server did not answer in time") == 4


@pytest.mark.parametrize(
    ("address", "settings", "message"),
    [
        ("s3://no-such-bucket/run", {}, "the bucket does not exist"),
        ("s3://onward-tests/run", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "access is denied"),
        ("s3://onward-tests/run", {"AWS_SECRET_ACCESS_KEY": "", "AWS_ACCESS_KEY_ID": ""}, "no credentials"),
        ("s3://onward-tests/run", {"AWS_PROFILE": "nobody"}, "nobody"),
        ("s3://onward-tests/run", {"ONWARD_S3_TIMEOUT_SECONDS": "soon"}, "a number above 0"),
        ("s3://onward-tests/nothing", {}, "missing or empty"),
        ("s3://not a bucket/run", {}, "Invalid bucket name"),
        ("s3://", {}, "s3://bucket/path"),
        ("gs://bucket/run", {}, "cannot use gs://"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_command_explains_a_wrong_set_up(place, monkeypatch, capsys, address, settings, message):
    monkeypatch.setattr(sys, "argv", [])
    for name, value in settings.items():
        monkeypatch.setenv(name, value)

    assert commands(*every_reader(address), ("train", address)) == [2] * 5
    assert [message in line for line in capsys.readouterr().err.splitlines()] == [True] * 5


def test_a_local_run_needs_no_s3_libraries_and_a_missing_extra_is_named():
    def without_the_extra():
        for preloaded in ("s3fs", "aiobotocore"):
            sys.modules.pop(preloaded, None)
        train("run")
        assert commands(("status", "run")) == [0]
        assert not {"s3fs", "aiobotocore"} & set(sys.modules)
        sys.modules["s3fs"] = sys.modules["aiohttp"] = None
        processes.command("status", "s3://bucket/run")

    assert "[s3]" in call(without_the_extra).refused()
    assert metrics("run")


def test_a_forked_worker_can_use_the_bucket_and_leaves_its_parent_whole(place):
    def fork():
        folder = open_folder(place)
        folder.write("parent", [b"1"])
        if not (pid := os.fork()):
            folder.write("child", [folder.read("parent")])
            del folder
            os._exit(0)
        return os.waitpid(pid, 0)[1], folder.read("child"), folder.local.is_dir()

    assert call(fork).ok().value == (0, b"1", True)
