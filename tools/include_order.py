"""Checks that each folder of src/ uses only those that docs/architecture.md puts below it."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from source_files import ROOT, tracked

# Lowest first. The folders of one set do not know each other.
LEVELS = [
    {"core"},
    {"kernels", "io"},
    {"comm"},
    {"optim", "model"},
    {"checkpoint", "runtime"},
    {"api"},
    {"train", "doctor"},
    {"study"},
    {"cli"},
]
LEVEL_OF = {folder: level for level, folders in enumerate(LEVELS) for folder in folders}
WITHOUT_MPI = {"optim", "checkpoint", "model", "train"}


def faults_in(path: Path) -> Iterator[str]:
    own = path.relative_to(ROOT / "src").parts[0]
    for number, line in enumerate(path.read_text().splitlines(), 1):
        place = f"{path.relative_to(ROOT)}:{number}"
        included = re.match(r'#include "(\w+)/', line)
        used = included[1] if included else own
        # The library's callers, the program among them, see api/ only through its public headers.
        if used not in (own, "lockstep") and (used == "api" or LEVEL_OF[used] >= LEVEL_OF[own]):
            yield f"{place}: {own} may not include from {used}"
        if own in WITHOUT_MPI and re.search(r"MPI|Mpi|\bmpi\b|_mpi|mpi_", line):
            yield f"{place}: {own} may know HostGroup, but not MPI"


if __name__ == "__main__":
    sources = tracked("src/*.?pp", "src/*.cu", "src/*.cuh")
    sys.exit("\n".join(fault for path in sources for fault in faults_in(path)) or None)
