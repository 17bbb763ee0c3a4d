import os
import shutil
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

from support import RANK, WORLD  # noqa: E402


@pytest.fixture
def folder():
    """One that all ranks share."""
    path = Path(os.fsdecode(WORLD.broadcast(b"" if RANK else os.fsencode(tempfile.mkdtemp()))))
    yield path
    if RANK == 0:
        shutil.rmtree(path)


def pytest_exception_interact(report):
    """The other ranks may be waiting for this one."""
    os.write(2, f"\nrank {RANK} FAILED {report.nodeid}\n{report.longreprtext}\n".encode())
    os._exit(1)
