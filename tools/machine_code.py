"""Fails unless the hot CUDA kernels have their 16-byte accesses and their occupancy.

It reads the machine code of every architecture in a program, and needs no GPU.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REGISTERS_PER_MULTIPROCESSOR = 65536


@dataclass(frozen=True)
class Rule:
    # Of the mangled name. The norms' kind 0 is narrow rows, and 1 wide ones.
    pattern: str
    # The fewest 16-byte accesses to global memory.
    loads: int
    stores: int
    # How many threads the registers of a multiprocessor must hold.
    threads: int


RULES = [
    Rule("adamw_kernel", loads=4, stores=3, threads=768),
    Rule("analyse_kernel", loads=4, stores=0, threads=1024),
    Rule("cross_entropy_kernel", loads=4, stores=4, threads=1024),
    Rule("layer_norm_kernel.*RowKindE0", loads=6, stores=4, threads=512),
    Rule("layer_norm_kernel.*RowKindE1", loads=10, stores=8, threads=512),
    Rule("layer_norm_backward_kernel.*RowKindE0", loads=7, stores=6, threads=512),
    Rule("layer_norm_backward_kernel.*RowKindE1", loads=10, stores=10, threads=512),
    Rule("nonlinearity_kernel", loads=2, stores=1, threads=1536),
    Rule("swiglu_kernel", loads=3, stores=2, threads=1024),
    Rule("rotate_kernel", loads=12, stores=8, threads=512),
    Rule("sum_bands_kernel", loads=8, stores=1, threads=768),
    Rule("embed_kernel", loads=2, stores=1, threads=1024),
]


def sections(program: Path, option: str) -> Iterator[tuple[tuple[str, str], str]]:
    """What cuobjdump prints of each kernel, by its architecture and name."""
    listing = subprocess.check_output(["cuobjdump", option, program], text=True)
    for architecture, code in re.findall(r"arch = (sm_\w+)\n(.*?)(?=Fatbin |\Z)", listing, re.S):
        for name, text in re.findall(r"Function (?:: )?(\w+)(.*?)(?=Function |\Z)", code, re.S):
            yield (architecture, name), text


def faults_of(rule: Rule, code: str, usage: str) -> Iterator[str]:
    for kind, instruction, least in (("loads", "LDG", rule.loads), ("stores", "STG", rule.stores)):
        if (count := len(re.findall(rf"\b{instruction}\.E\.128", code))) < least:
            yield f"{count} {kind} of 16 bytes, not {least}"
    used = {name: int(value) for name, value in re.findall(r"(REG|STACK):(\d+)", usage)}
    if used["REG"] * rule.threads > REGISTERS_PER_MULTIPROCESSOR:
        yield f"{used['REG']} registers, too many for {rule.threads} threads"
    if used["STACK"] > 0:
        yield f"{used['STACK']} bytes of stack"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "program", nargs="?", type=Path, default=ROOT / "build/release/bin/lockstep"
    )
    program = parser.parse_args().program
    usages = dict(sections(program, "--dump-resource-usage"))
    codes = dict(sections(program, "--dump-sass"))
    architectures = sorted({architecture for architecture, _ in codes})

    faults, checked = [], 0
    for rule in RULES:
        kernels = [kernel for kernel in codes if re.search(rule.pattern, kernel[1])]
        if not kernels or {architecture for architecture, _ in kernels} != set(architectures):
            faults.append(f"{rule.pattern} is missing")
        for kernel in kernels:
            faults += [f"{kernel}: {f}" for f in faults_of(rule, codes[kernel], usages[kernel])]
        checked += len(kernels)
    print(*faults, sep="\n", end="\n" * bool(faults))
    print(f"{checked} kernels for {', '.join(architectures)}: {len(faults)} fault(s)")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
