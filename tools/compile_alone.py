"""Fails unless each header and source file compiles by itself.

The build compiles a folder's files as one, which hides a missing #include.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from source_files import ROOT, recently_changed, tracked


def commands_in(build: Path) -> dict[Path, list[str]]:
    """By source file, without the input and the output."""
    commands = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        commands[Path(entry["file"]).resolve()] = words[: min(map(words.index, ("-c", "-o")))]
    return commands


def command_for(file: Path, commands: dict[Path, list[str]]) -> list[str]:
    """A file that is not compiled by itself takes the flags of its nearest neighbour that is."""
    is_cuda = file.suffix in (".cu", ".cuh")
    near = ROOT / "src/api" / file.name if file.is_relative_to(ROOT / "include") else file
    neighbour = max(
        (source for source in commands if (source.suffix == ".cu") == is_cuda),
        key=lambda source: (
            len(Path(os.path.commonpath([source, near])).parts),
            source.stem == near.stem,
            len(commands[source]),
        ),
    )
    if not is_cuda:
        # Through an #include, since a compiler warns of `#pragma once` in its main file.
        return [*commands[neighbour], "-fsyntax-only", "-include", str(file), "-xc++", os.devnull]
    flags = [word for word in commands[neighbour] if not word.startswith("--generate-code")]
    return [*flags, "-w", "-ptx", "-o", os.devnull, str(file)]


def passes(file: Path, commands: dict[Path, list[str]]) -> bool:
    done = subprocess.run(command_for(file, commands), capture_output=True, text=True)
    if done.returncode != 0:
        print(f"{file} does not compile alone:\n{done.stderr[:2000]}", flush=True)
    return done.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder that was configured without unity")
    parser.add_argument("only", nargs="*", help="parts of the paths of the files to check")
    parser.add_argument("--recent", action="store_true", help="only those changed recently")
    args = parser.parse_intermixed_args()

    files = set(tracked("*.cpp", "*.hpp", "*.cu", "*.cuh"))
    if args.recent:
        files &= recently_changed()
    chosen = [file for file in files if any(part in str(file) for part in args.only or [""])]
    commands = commands_in(args.build)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda file: passes(file, commands), sorted(chosen)))
    print(f"{sum(results)} of {len(results)} files compile alone")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
