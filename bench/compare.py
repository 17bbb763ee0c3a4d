"""Times Lockstep and PyTorch on the same work and hardware, in turns, and prints the ratios.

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
PRESETS = {
    "nano": (4, 4, 128, 64, 256),
    "mini": (6, 6, 384, 256, 256),
    "gpt2": (12, 12, 768, 1024, 50257),
}
ONE_CPU_THREAD = ("--device", "cpu", "--threads", 1)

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
        output = launch(ranks, program, "bench", "step", "--json", *options)
        return float(json.loads(output)["median_ms"])

    return timer


def train(program: Path, ranks: int, out: Path, *options: object) -> None:
    text = HERE / "compare.py"  # Any text takes as long as any other.
    launch(ranks, program, "train", "--data", text, "--val-fraction", 0, "--out", out, *options)


def lockstep_training(program: Path, ranks: int, *options: object) -> Timer:
    def timer(scratch: Path) -> float:
        train(program, ranks, scratch, *options)
        lines = (scratch / "metrics.jsonl").read_text().splitlines()
        return float(statistics.median(json.loads(line)["step_ms"] for line in lines[2:]))

    return timer


def step_contests(program: Path) -> list[Contest]:
    work = ("--params", PARAMS)
    alone = [
        Contest(
            f"guarded step, 1 process of {threads} thread(s)",
            lockstep_step(program, 1, *work, "--device", "cpu", "--threads", threads),
            [pytorch(1, *work, "--threads", threads)],
        )
        for threads in (1, 2)
    ]
    together = [
        Contest(
            f"guarded step, 2 ranks, transport {transport}",
            lockstep_step(program, 2, *work, *ONE_CPU_THREAD, "--transport", transport),
            [pytorch(2, *work), pytorch(2, *work, "--zero")],
        )
        for transport in ("auto", "messages")
    ]
    return alone + together


def config_of(model: str, scratch: Path) -> Path:
    """Lockstep's preset, for both sides to read."""
    sizes = zip(
        ("n_layer", "n_head", "n_embd", "n_positions", "vocab_size"), PRESETS[model], strict=True
    )
    no_dropout = {f"{where}_pdrop": 0 for where in ("attn", "embd", "resid")}
    config = scratch / f"{model}.json"
    config.write_text(json.dumps({"model_type": "gpt2", **dict(sizes), **no_dropout}))
    return config


def training_contest(program: Path, model: str, batch: int, steps: int, scratch: Path) -> Contest:
    config = config_of(model, scratch)
    work = ("--config", config, "--batch", batch, "--steps", steps)
    ours = ("--model", config, "--global-batch", batch, "--steps", steps + 2)
    return Contest(
        f"training {model}, batch {batch}, 2 ranks",
        lockstep_training(program, 2, *ours, *ONE_CPU_THREAD),
        [pytorch(1, *work, "--threads", 2), pytorch(2, *work), pytorch(2, *work, "--zero")],
    )


def cpu_contests(program: Path, scratch: Path) -> list[Contest]:
    return [
        *step_contests(program),
        training_contest(program, "nano", 12, 60, scratch),
        training_contest(program, "mini", 8, 4, scratch),
    ]


def gpu_contests(program: Path, scratch: Path, rehearsal: bool) -> list[Contest]:
    """On one GPU; or in small on the CPU, which tests this script and measures nothing of note."""
    device, params, model, batch = (
        ("cpu", 2**20, "nano", 2) if rehearsal else ("cuda", 2**27, "gpt2", 32)
    )
    peer = ("--device", device, "--gpu-style")
    step = lockstep_step(program, 1, "--device", device, "--params", params, "--no-check")
    config = config_of(model, scratch)
    ours = ("--model", config, "--global-batch", batch, "--micro-batch", batch, "--steps", 22)
    theirs = ("--config", config, "--batch", batch, "--steps", 20)
    return [
        Contest("guarded step", step, [pytorch(1, *peer, "--params", params)]),
        Contest(
            "guarded step against a copy of its traffic",
            step,
            [pytorch(1, *peer, "--copy", params)],
        ),
        Contest(
            f"training {model} in bf16 on {batch * PRESETS[model][3]} tokens",
            lockstep_training(
                program, 1, *ours, "--device", device, "--dtype", "bf16", "--check-every", 0
            ),
            [pytorch(1, *peer, *theirs)],
        ),
    ]


def overhead_contests(program: Path) -> list[Contest]:
    """Lockstep's best case against its other cases."""

    def contest(name: str, ranks: int, params: int, best: str, other: str) -> Contest:
        def timer(options: str) -> Timer:
            work = ("--params", params, "--no-check", *options.split())
            return lockstep_step(program, ranks, *work, *ONE_CPU_THREAD)

        return Contest(
            f"{name}, {params:,} parameters, {ranks} rank(s)", timer(best), [timer(other)]
        )

    owners = ("--buffers library", "--buffers caller")
    counts = ("--tensors 100", "--tensors 10000")
    return [
        *(contest("the caller's buffers", ranks, PARAMS, *owners) for ranks in (1, 2)),
        *(
            contest("10,000 tensors", ranks, params, *counts)
            for params in (PARAMS, 10**7, 10**6)
            for ranks in (1, 2)
        ),
    ]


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
    print(f"| {contest.name} | {ours:.2f} | {theirs:.2f} | {ratio} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=HERE.parent / "build/release/bin/lockstep")
    kinds = ["cpu", "overheads", "gpu", "rehearsal"]
    parser.add_argument("--contests", choices=kinds, default="cpu")
    parser.add_argument(
        "--warm-up", action="store_true", help="only run PyTorch, to fill its caches"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the contests whose name contains this")
    args = parser.parse_args()

    if args.contests == "overheads":
        print("| Case | Without it, ms | With it, ms | Ratio |")
    else:
        print("| Work | Lockstep, ms | PyTorch, ms | Speed-up |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        if args.contests == "cpu":
            contests = cpu_contests(args.program, Path(scratch))
        elif args.contests == "overheads":
            contests = overhead_contests(args.program)
        else:
            contests = gpu_contests(args.program, Path(scratch), args.contests == "rehearsal")
        for contest in contests:
            if args.only not in contest.name:
                continue
            if args.warm_up:
                fastest(contest.theirs)
            else:
                report(contest, args.rounds)


if __name__ == "__main__":
    main()
