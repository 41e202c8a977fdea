import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def tmp_path():
    """On the disk, unlike the other tests' folders, since locks and direct writes depend on it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()
