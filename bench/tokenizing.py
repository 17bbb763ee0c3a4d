"""Times lockstep-tokenize beside the tokenizers library's own batch call, in turns.

The library gets its texts in memory, and must give their ids. Start-up, which is timed on one
record, is taken off the program's time.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tokenizers

TOOL = Path(__file__).resolve().parents[1] / "python/lockstep_tokenize.py"
MIB = 2**20
# Linux gives a child its parent's peak, so the measured process is a small one's child.
MEASURED = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def run_tool(model: Path, *inputs: Path) -> tuple[float, float]:
    """Its seconds, and its peak in MiB."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, TOOL, "--model", model, "--out", out, *inputs]
        start = time.perf_counter()
        peak = subprocess.check_output([sys.executable, "-c", MEASURED, *map(str, command)])
        return time.perf_counter() - start, int(peak) / 1024


def run_library(model: Path, texts: list[str]) -> float:
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    encode = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
    start = time.perf_counter()
    for first in range(0, len(texts), 1000):
        for encoding in encode(texts[first : first + 1000]):
            len(encoding.ids)
    return time.perf_counter() - start


def write_records(path: Path, texts: list[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a folder with a tokenizer")
    parser.add_argument("--text", type=Path, default="tinyshakespeare.txt")
    parser.add_argument("--mib", type=int, default=20, help="of the corpus")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    text, choose = args.text.read_text(), random.Random(0)
    starts = [choose.randrange(len(text) - 8192) for _ in range(args.mib * MIB // 4096)]
    texts = [text[start : start + choose.randrange(1, 8192)] for start in starts]
    with tempfile.TemporaryDirectory() as scratch:
        corpus = write_records(Path(scratch, "corpus.jsonl"), texts)
        lone = write_records(Path(scratch, "lone.jsonl"), texts[:1])
        pairs = []
        for _ in range(args.rounds):
            seconds, peak = run_tool(args.model, corpus)
            pairs.append((seconds - run_tool(args.model, lone)[0], run_library(args.model, texts)))
        ratios = [theirs / ours for ours, theirs in pairs]
        ours, theirs = (args.mib / statistics.median(each) for each in zip(*pairs, strict=True))
        print(f"tokenizers {tokenizers.__version__}: {ours:.1f} MiB/s beside {theirs:.1f}")
        print(f"{statistics.median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%})")
        print(f"peak {peak:.0f} MiB; at ten times, {run_tool(args.model, *[corpus] * 10)[1]:.0f}")
        long = write_records(Path(scratch, "long.jsonl"), [text * 10])
        print(f"one record of {len(text) / 1e5:.0f} MB: {run_tool(args.model, long)[1]:.0f} MiB")


if __name__ == "__main__":
    main()
