"""Two hosts, as network namespaces of this one with a virtual cable between them."""

import ctypes
import os
import shutil
import subprocess

import pytest

import onward
from processes import Process
from runs import manifest

ADDRESSES = {"IPv4": ("192.0.2.{}", "/24", "127.0.1.1"), "IPv6": ("2001:db8::{}", "/64 nodad", "::1")}


def ip(line):
    return subprocess.run(["ip", *line.split()], capture_output=True, check=True)


@pytest.fixture
def hosts():
    names = [f"onward-{os.getpid()}-{number}" for number in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs the right to make network namespaces")
    try:
        ip(f"netns add {names[1]}")
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for name in names:
            ip(f"-n {name} link set lo up"), ip(f"-n {name} link set cable up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def train_on(host, rank, first_host):
    with open(f"/run/netns/{host}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR=first_host, MASTER_PORT="29500")
    with onward.Run("run") as run:
        return [batch.item() for batch in run.batches(range(2), 2, epochs=1, shuffle=False)]


@pytest.mark.parametrize("family", ADDRESSES)
def test_hosts_find_each_other_though_the_first_knows_itself_by_a_loopback_address(hosts, family):
    address, network, loopback = ADDRESSES[family]
    for number, host in enumerate(hosts, start=1):
        ip(f"-n {host} address add {address.format(number)}{network} dev cable")

    both = [Process(train_on, hosts[0], 0, loopback), Process(train_on, hosts[1], 1, address.format(1))]

    assert [process.wait().ok().value for process in both] == [[0], [1]]
    assert manifest("run")["progress"]["step"] == 1
