import gc
import os
import shutil
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("commands", "drilling", "processes", "runs")

import internals  # noqa: E402
import processes  # noqa: E402
from onward import script_seeds  # noqa: E402

MEMORY = "/dev/shm"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
internals.save_no_sooner_than(600)  # or which checkpoints a test finds would depend on the clock


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    """Keep the tests' files in memory, where a small run takes a fifth less CPU. `--basetemp` keeps them."""
    if config.option.basetemp or not os.access(MEMORY, os.W_OK):
        return
    if shutil.disk_usage(MEMORY).free > 2**33 and not os.statvfs(MEMORY).f_flag & os.ST_NOEXEC:
        config.option.basetemp = folder = tempfile.mkdtemp(prefix="onward-", dir=MEMORY)
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The test modules import a million objects, and almost none is garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Freeze what outlives a test, or each collection and each resume of later tests would walk it."""
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def on_the_cpu():
    """The trainer would take a GPU, which neither a fork nor several processes can share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    """Each test works in an empty directory, and leaves no process behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(script_seeds, "_next", script_seeds.ScriptSeed(0))  # as in a script of its own
    script_seeds.note_generators()
    torch.set_num_threads(1)  # as in the tests' processes. More would only wait for each other.
    yield
    processes.end_all()
