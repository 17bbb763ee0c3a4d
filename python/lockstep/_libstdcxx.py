"""A process has one libstdc++, the first to be loaded, so that must be the newest that it needs.

The extension would load the system's, which is too old for the PyTorch of a conda environment.
"""

import ctypes
import sys
from pathlib import Path


def _version_of(name: str) -> list[int]:
    return [int(part) for part in name.split(".") if part.isdecimal()]


def _load_the_environments_if_newer() -> None:
    library = (Path(sys.base_prefix) / "lib" / "libstdc++.so.6").resolve()
    built_with = Path(__file__).with_name("libstdcxx.txt").read_text()
    if library.exists() and _version_of(library.name) > _version_of(built_with):
        ctypes.CDLL(str(library))


_load_the_environments_if_newer()
