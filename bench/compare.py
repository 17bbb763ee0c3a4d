"""Times Lockstep and PyTorch on the same work and two cores, in turns, and prints the ratios.

Run it with a Python that has torch and transformers. A machine's speed drifts, so each ratio is
taken within one round, against the fastest of PyTorch's variants in that round.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
PARAMS = 32_768_000

# Runs once, with a scratch folder, and returns the median milliseconds of a step.
Timer = Callable[[Path], float]


@dataclass
class Contest:
    name: str
    ours: Timer
    theirs: list[Timer]


def launch(ranks: int, *command: object) -> str:
    words = [*(["mpirun", "-np", ranks] if ranks > 1 else []), *command]
    done = subprocess.run(
        [str(word) for word in words], capture_output=True, text=True, timeout=600
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, words))} failed:\n{done.stderr}")
    return done.stdout


def pytorch(ranks: int, *options: object) -> Timer:
    def timer(scratch: Path) -> float:
        peer = HERE / "torch_peer.py"
        output = launch(ranks, sys.executable, peer, "--store", scratch / "store", *options)
        return float(json.loads(output)["median_ms"])

    return timer


def lockstep_step(program: Path, ranks: int, *options: object) -> Timer:
    def timer(_: Path) -> float:
        output = launch(ranks, program, "bench", "step", "--params", PARAMS, "--json", *options)
        return float(json.loads(output)["median_ms"])

    return timer


def train(program: Path, ranks: int, out: Path, *options: object) -> None:
    text = HERE / "compare.py"  # Any text takes as long as any other.
    launch(ranks, program, "train", "--data", text, "--val-fraction", 0, "--out", out, *options)


def lockstep_training(program: Path, ranks: int, *options: object) -> Timer:
    def timer(scratch: Path) -> float:
        train(program, ranks, scratch, "--threads", 2 // ranks, *options)
        lines = (scratch / "metrics.jsonl").read_text().splitlines()
        return float(statistics.median(json.loads(line)["step_ms"] for line in lines[2:]))

    return timer


def step_contests(program: Path) -> list[Contest]:
    work = ("--params", PARAMS)
    alone = [
        Contest(
            f"guarded step, 1 process of {threads} thread(s)",
            lockstep_step(program, 1, "--threads", threads),
            [pytorch(1, *work, "--threads", threads)],
        )
        for threads in (1, 2)
    ]
    together = [
        Contest(
            f"guarded step, 2 ranks, transport {transport}",
            lockstep_step(program, 2, "--threads", 1, "--transport", transport),
            [pytorch(2, *work), pytorch(2, *work, "--zero")],
        )
        for transport in ("auto", "messages")
    ]
    return alone + together


def training_contest(program: Path, model: str, batch: int, steps: int, scratch: Path) -> Contest:
    train(program, 1, scratch / model, "--model", model, "--steps", 1, "--global-batch", 1)
    config = scratch / model / "model" / "config.json"
    work = ("--config", config, "--batch", batch, "--steps", steps)
    return Contest(
        f"training {model}, batch {batch}, 2 ranks",
        lockstep_training(
            program, 2, "--model", model, "--global-batch", batch, "--steps", steps + 2
        ),
        [pytorch(1, *work, "--threads", 2), pytorch(2, *work), pytorch(2, *work, "--zero")],
    )


def fastest(timers: list[Timer]) -> float:
    times = []
    for timer in timers:
        with tempfile.TemporaryDirectory() as scratch:
            times.append(timer(Path(scratch)))
    return min(times)


def report(contest: Contest, rounds: int) -> None:
    pairs = [(fastest([contest.ours]), fastest(contest.theirs)) for _ in range(rounds)]
    ours, theirs = (statistics.median(times) for times in zip(*pairs, strict=True))
    ratios = [their_ms / our_ms for our_ms, their_ms in pairs]
    ratio = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"| {contest.name} | {ours:.1f} | {theirs:.1f} | {ratio} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=HERE.parent / "build/release/bin/lockstep")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the contests whose name contains this")
    args = parser.parse_args()

    print("| Work | Lockstep, ms | PyTorch, ms | Speed-up |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for contest in [
            *step_contests(args.program),
            training_contest(args.program, "nano", 12, 60, Path(scratch)),
            training_contest(args.program, "mini", 8, 4, Path(scratch)),
        ]:
            if args.only in contest.name:
                report(contest, args.rounds)


if __name__ == "__main__":
    main()
