import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("runs", "processes")

import processes  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    """Each test works in an empty directory, and leaves no process behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))
    yield
    processes.end_all()
