"""The processes of a run read its checkpoint once between them."""

import re
import shutil
import socket
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch
import xxhash
from torch import nn

import buckets
import onward
from processes import rank, together
from runs import checkpoint, manifest, starts

pytestmark = pytest.mark.slow

WIDTH, LAYERS = 512, 8
STATE = 3 * 4 * LAYERS * WIDTH * (WIDTH + 1)  # bytes of weights and moments


def built(width=WIDTH, is_sharded=False):
    """Its optimizer has two groups, so a restore does not take the tensors in the order of the files."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS)))
    model[0].weight.data = model[0].weight.data.t()
    if is_sharded:
        from torch.distributed.fsdp import fully_shard

        model[0].weight.data = model[0].weight.data.contiguous()
        torch.distributed.init_process_group("gloo")
        fully_shard(model)
    groups = [{"params": list(model[start::2].parameters())} for start in (1, 0)]
    return {"model": model, "optimizer": torch.optim.AdamW(groups)}


def digest(model, optimizer):
    state = [t for p in model.parameters() for t in (p, *optimizer.state[p].values())]
    local = (t.to_local() if hasattr(t, "to_local") else t for t in state)
    return xxhash.xxh3_128_hexdigest(b"".join(t.detach().numpy().tobytes() for t in local))


def train(folder, steps=2, **building):
    objects = built(**building)
    with onward.Run(folder, save_every=1, **objects) as run:
        for _ in run.batches(steps=steps):
            objects["model"](torch.ones(objects["model"][0].in_features)).square().mean().backward()
            objects["optimizer"].step()
            objects["optimizer"].zero_grad()
    return digest(**objects)


def bytes_read():
    """The kernel's count. It leaves out what comes by socket, as from the other processes."""
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def restore(folder, **building):
    objects, before = built(**building), bytes_read()
    with onward.Run(folder, **objects) as run:
        for _ in run.batches(steps=3):
            return bytes_read() - before, digest(**objects)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_each_process_reads_one_share_of_a_replicated_run(count):
    trained = train("run")

    read, digests = zip(*(each.value for each in together(count, restore, "run").ok()), strict=True)

    print(f"{STATE:,} bytes of state; read: {read}")
    assert set(digests) == {trained}
    assert STATE <= sum(read) < 1.05 * STATE
    assert max(read) < 1.2 * STATE / count


def test_shards_are_read_by_their_holders():
    trained = [each.value for each in together(2, train, "run", is_sharded=True).ok()]

    restored = together(2, restore, "run", is_sharded=True).ok()

    assert [each.value[1] for each in restored] == trained
    assert all(STATE / 2 <= each.value[0] < 1.1 * STATE / 2 for each in restored)


class CountingRelay(buckets.Relay):
    """Counts the bytes that the server sends."""

    def __init__(self):
        self.sizes = []
        super().__init__()

    def _pass_on(self, source, target, _is_doomed):
        is_from_server = source.getpeername()[1] == urlsplit(buckets.ENDPOINT).port
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            while data := source.recv(2**18):
                self.sizes.append(len(data) * is_from_server)
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)
        except OSError:
            return


def test_a_bucket_sends_a_replicated_run_once(monkeypatch):
    place = buckets.new_place(monkeypatch)
    trained = train(place)
    relay = CountingRelay()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.port}")

    restored = together(4, restore, place).ok()
    relay.close()

    print(f"{STATE:,} bytes of state; sent: {sum(relay.sizes):,}")
    assert {each.value[1] for each in restored} == {trained}
    assert STATE <= sum(relay.sizes) < 1.05 * STATE


def test_damage_in_any_share_sends_all_back_together():
    older = train("whole", steps=1, width=8)
    train("whole", width=8)
    for file, place in (("model", -1), ("optimizer", -1), ("optimizer", 20)):  # the last is in a header
        folder = shutil.copytree("whole", f"{file}{place}")
        path = checkpoint(folder, 2) / f"{file}.safetensors"
        data = bytearray(path.read_bytes())
        data[place] ^= 1
        path.write_bytes(data)

        restored = together(3, restore, folder, width=8).ok()

        assert {each.value[1] for each in restored} == {older}
        assert starts(folder)[-1] == 1


def test_a_process_that_cannot_take_the_state_leaves_none_waiting():
    train("run", width=8)
    before = manifest("run")

    refused = together(3, lambda: restore("run", width=9 if rank() == 1 else 8))

    assert refused.statuses == [2, 2, 2]
    assert refused.err.count("does not fit `model`") == 1
    assert manifest("run") == before


def test_a_process_that_takes_the_tensors_in_another_order_gets_them_right():
    def weights(is_new):
        torch.manual_seed(is_new)
        layers = [(name, nn.Linear(4, 4)) for name in "abc"]
        model = nn.ModuleDict(layers[::-1] if rank() == 1 else layers)
        with onward.Run("run", model=model) as run:
            list(run.batches(steps=1)) if is_new else None
            return {name: value.tolist() for name, value in model.state_dict().items()}

    saved = weights(is_new=True)

    assert [each.value for each in together(3, weights, is_new=False).ok()] == [saved] * 3
