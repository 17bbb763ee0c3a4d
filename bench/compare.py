"""Times Lockstep and PyTorch on the same work and hardware, in turns, and prints the ratios.

Run it with a Python that has torch and transformers. A machine's speed drifts, so each ratio is
taken within one round, against the fastest of PyTorch's variants in that round. So is the share of
the limit: the step's memory traffic alone, or the linear layers' matmuls alone in PyTorch.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
PARAMS = 32_768_000
PRESETS = {"nano": (4, 4, 128, 256), "mini": (6, 6, 384, 256), "gpt2": (12, 12, 768, 50257)}
# The first step, which is not timed, would have the check.
UNCHECKED = ("--check-every", 0, "--checkpoint-every", 0)
ONE_CPU_THREAD = ("--device", "cpu", "--threads", 1)
LORA_STEPS = (
    "--model",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "--seq-len",
    128,
    "--micro-batch",
    2,
    "--steps",
    6,
)

# Runs once, with a scratch folder, and returns the median milliseconds of a step.
Timer = Callable[[Path], float]


@dataclass
class Contest:
    name: str
    ours: Timer
    theirs: list[Timer]
    limit: Timer | None = None


def launch(ranks: int, *command: object) -> str:
    crowded = ["--oversubscribe"] if ranks > len(os.sched_getaffinity(0)) else []
    return output_of(*(["mpirun", *crowded, "-np", ranks] if ranks > 1 else []), *command)


def torchrun(ranks: int, script: str, *options: object) -> Any:
    """The JSON that a script of this folder prints."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    meeting = ("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0")
    launcher = (sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1")
    return json.loads(
        output_of(*launcher, *meeting, "--nproc-per-node", ranks, HERE / script, *options)
    )


def output_of(*words: object) -> str:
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
    # Any text takes as long as any other.
    data = () if "--data" in options else ("--data", HERE / "compare.py")
    launch(ranks, program, "train", *data, "--val-fraction", 0, "--out", out, *options)


def lockstep_training(program: Path, ranks: int, *options: object) -> Timer:
    def timer(scratch: Path) -> float:
        train(program, ranks, scratch, *options)
        lines = (scratch / "metrics.jsonl").read_text().splitlines()
        return float(statistics.median(json.loads(line)["step_ms"] for line in lines[2:]))

    return timer


def step_contests(program: Path, dtype: str) -> list[Contest]:
    work = ("--params", PARAMS, "--dtype", dtype)
    ours = (*work, "--grad-dtype", dtype, "--no-check")

    def limit(ranks: int, threads: int) -> Timer:
        # The owner reads each rank's gradient, and its own once more.
        gradient, weight = (4, 0) if dtype == "fp32" else (2, 2)
        traffic = PARAMS * (24 + (ranks + 1) * gradient + weight)
        return pytorch(ranks, "--traffic", traffic, "--threads", threads)

    alone = [
        Contest(
            f"guarded step, {dtype}, 1 process of {threads} thread(s)",
            lockstep_step(program, 1, *ours, "--device", "cpu", "--threads", threads),
            [pytorch(1, *work, "--threads", threads)],
            limit(1, threads),
        )
        for threads in (1, 2)
    ]
    peers, two_ranks = [pytorch(2, *work), pytorch(2, *work, "--zero")], limit(2, 1)
    together = [
        Contest(
            f"guarded step, {dtype}, 2 ranks, transport {transport}",
            lockstep_step(program, 2, *ours, *ONE_CPU_THREAD, "--transport", transport),
            peers,
            two_ranks,
        )
        for transport in ("auto", "messages")
    ]
    return alone + together


def config_of(model: str, seq_len: int, scratch: Path) -> Path:
    """Lockstep's preset, for both sides to read."""
    sizes = dict(zip(("n_layer", "n_head", "n_embd", "vocab_size"), PRESETS[model], strict=True))
    no_dropout = {f"{where}_pdrop": 0 for where in ("attn", "embd", "resid")}
    config = scratch / f"{model}.json"
    config.write_text(
        json.dumps({"model_type": "gpt2", "n_positions": seq_len, **sizes, **no_dropout})
    )
    return config


def training_contests(program: Path, scratch: Path, compiled: bool) -> list[Contest]:
    def contest(model: str, batch: int, seq_len: int, steps: int, dtype: str = "fp32") -> Contest:
        config = config_of(model, seq_len, scratch)
        work = ("--config", config, "--batch", batch, "--steps", steps, "--dtype", dtype)
        matmuls = ("--matmuls", config, "--tokens", batch * seq_len, "--dtype", dtype)
        ours = ("--model", config, "--global-batch", batch, "--steps", steps + 2, *UNCHECKED)
        theirs = [pytorch(1, *work, "--threads", 2), pytorch(2, *work), pytorch(2, *work, "--zero")]
        return Contest(
            f"training {model}, {dtype}, {batch} x {seq_len} tokens, 2 ranks",
            lockstep_training(program, 2, *ours, "--dtype", dtype, *ONE_CPU_THREAD),
            theirs + [pytorch(1, *work, "--threads", 2, "--compile")] * compiled,
            pytorch(2, *matmuls, "--steps", steps),
        )

    return [
        contest("nano", 12, 64, 40),
        contest("mini", 8, 256, 3),
        contest("mini", 8, 256, 3, "bf16"),
        contest("gpt2", 2, 256, 1),
    ]


def stage_contests(program: Path, scratch: Path) -> list[Contest]:
    """A speed-up of 0.95x beside stage 1 is a stage that is 5% slower."""
    config = config_of("mini", 256, scratch)
    work = ("--model", config, "--global-batch", 8, "--steps", 7, *UNCHECKED, *ONE_CPU_THREAD)
    ours = {stage: lockstep_training(program, 2, *work, "--zero", stage) for stage in (1, 2, 3)}
    fsdp = pytorch(2, "--config", config, "--batch", 8, "--steps", 3, "--fully-shard")
    return [
        Contest("mini at stage 2, beside stage 1", ours[2], [ours[1]]),
        Contest("mini at stage 3, beside stage 1", ours[3], [ours[1]]),
        Contest("mini at stage 3, beside fully_shard", ours[3], [fsdp]),
    ]


def packing_contests(program: Path, scratch: Path) -> list[Contest]:
    """Both process as many tokens in a step."""
    text = (HERE / "compare.py").read_text()
    for number in range(400):
        document = scratch / "documents" / f"{number}.txt"
        document.parent.mkdir(exist_ok=True)
        document.write_text(text[40 * number :][: 20 + 37 * number % 140])

    def timer(packing: str) -> Timer:
        work = ("--model", "mini", "--global-batch", 8, "--steps", 7, *UNCHECKED, *ONE_CPU_THREAD)
        data = ("--data", scratch / "documents", "--packing", packing)
        return lockstep_training(program, 2, *work, *data)

    return [
        Contest("mini, packed by documents, beside a stream", timer("documents"), [timer("stream")])
    ]


def lora_work(scratch: Path) -> tuple[object, ...]:
    """For two ranks. Any tokens take as long as any others."""
    tokens = scratch / "tokens.bin"
    tokens.write_bytes(bytes(range(100)) * 1000)
    data = ("--data", tokens, "--data-format", "uint16", "--global-batch", 4)
    return (*LORA_STEPS, *data, *UNCHECKED, *ONE_CPU_THREAD)


def lora_contests(program: Path, scratch: Path) -> list[Contest]:
    def peer(_: Path) -> float:
        return float(torchrun(2, "lora_peer.py", *LORA_STEPS, "--lora-rank", 16)["median_ms"])

    ours = lockstep_training(program, 2, *lora_work(scratch), "--lora-rank", 16)
    return [Contest("LoRA on SmolLM2-135M, beside peft under DDP", ours, [peer])]


def muon_contests(program: Path, scratch: Path, text: Path) -> list[Contest]:
    """Whole runs to tuned AdamW's loss on Tiny Shakespeare. PyTorch gets Muon's count of steps."""
    loss, adamw_steps, muon_steps = 1.775, 2000, 850

    def run(steps: int, *options: object) -> Timer:
        def timer(out: Path) -> float:
            work = ("--data", text, "--out", out, "--steps", steps, "--eval-every", 0, *options)
            launch(2, program, "train", *work, *ONE_CPU_THREAD, *UNCHECKED)
            steps_taken = [
                json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()
            ]
            if (reached := steps_taken[-1]["val_loss"]) > loss:
                sys.exit(f"{options} reached {reached}, not {loss}")
            return steps * float(statistics.median(step["step_ms"] for step in steps_taken))

        return timer

    def peer(ranks: int, *options: object) -> Timer:
        work = ("--config", config_of("nano", 64, scratch), "--batch", 12, "--steps", 40, "--muon")
        return lambda out: muon_steps * pytorch(ranks, *work, *options)(out)

    def step(optimizer: str) -> Timer:
        return lockstep_training(
            program, 2, "--steps", 100, "--optimizer", optimizer, *ONE_CPU_THREAD, *UNCHECKED
        )

    muon = run(muon_steps, "--optimizer", "muon", "--lr", 6e-3)
    return [
        Contest("to the loss, beside Lockstep's AdamW", muon, [run(adamw_steps, "--lr", 3e-3)]),
        Contest(
            "to the loss, beside PyTorch's Muon",
            muon,
            [peer(1, "--threads", 2), peer(2), peer(2, "--zero")],
        ),
        Contest("a step of AdamW, beside one of Muon", step("adamw"), [step("muon")]),
    ]


def moment_contests(program: Path) -> list[Contest]:
    def timer(ranks: int, dtype: str) -> Timer:
        return lockstep_step(program, ranks, "--moment-dtype", dtype, "--no-check", *ONE_CPU_THREAD)

    return [
        Contest(
            f"guarded step, bf16 moments beside fp32, {ranks} rank(s)",
            timer(ranks, "bf16"),
            [timer(ranks, "fp32")],
        )
        for ranks in (1, 2)
    ]


def optimizer_contests(scratch: Path) -> list[Contest]:
    """One PyTorch program, with ShardedAdamW and with what that replaces."""
    step = ("--users-params", PARAMS)
    ours = pytorch(2, *step, "--lockstep")
    by_hand = [pytorch(2, "--params", PARAMS), pytorch(2, "--params", PARAMS, "--zero")]
    training = ("--config", config_of("nano", 64, scratch), "--batch", 12, "--steps", 40)
    return [
        Contest("step, beside ZeRO, GradScaler and clipping", ours, [pytorch(2, *step, "--zero")]),
        Contest("step, beside PyTorch's fastest guarded step", ours, by_hand),
        Contest(
            "training nano, beside DDP and clipping",
            pytorch(2, *training, "--lockstep"),
            [pytorch(2, *training), pytorch(2, *training, "--zero")],
        ),
    ]


def torchrun_contests(scratch: Path) -> list[Contest]:
    def timer(script: str, *options: object) -> Timer:
        return lambda _: float(torchrun(2, script, *options)["median_ms"])

    step = ("--users-params", PARAMS, "--lockstep", "--steps", 30)
    trainer = ("trainer_peer.py", "--config", config_of("mini", 256, scratch))
    stock = [timer(*trainer)]
    return [
        Contest(
            "step under torchrun, beside mpirun", timer("torch_peer.py", *step), [pytorch(2, *step)]
        ),
        Contest("Trainer, beside DDP", timer(*trainer, "--zero", 1), stock),
        Contest("Trainer with zero=2, beside DDP", timer(*trainer, "--zero", 2), stock),
    ]


def gpu_contests(program: Path, scratch: Path, rehearsal: bool) -> list[Contest]:
    """On one GPU; or in small on the CPU, which tests this script and measures nothing of note."""
    device, params, model, batch, seq_len = (
        ("cpu", 2**20, "nano", 2, 64) if rehearsal else ("cuda", 2**27, "gpt2", 64, 1024)
    )
    peer = ("--device", device, "--gpu-style")
    config = config_of(model, seq_len, scratch)
    ours = ("--model", config, "--global-batch", batch, "--micro-batch", batch, "--steps", 22)
    theirs = ("--config", config, "--batch", batch, "--steps", 20)

    def step(dtype: str, traffic: int) -> Contest:
        work = ("--params", params, "--dtype", dtype)
        return Contest(
            f"guarded step, {dtype}",
            lockstep_step(
                program, 1, *work, "--grad-dtype", dtype, "--device", device, "--no-check"
            ),
            [pytorch(1, *peer, *work)],
            pytorch(1, *peer, "--traffic", traffic * params),
        )

    return [
        step("fp32", 32),
        step("bf16", 30),
        Contest(
            f"training {model} in bf16 on {batch * seq_len} tokens",
            lockstep_training(program, 1, *ours, "--device", device, "--dtype", "bf16", *UNCHECKED),
            [pytorch(1, *peer, *theirs)],
            pytorch(1, *peer, "--matmuls", config, "--tokens", batch * seq_len, "--dtype", "bf16"),
        ),
    ]


def gpu_option_contests(program: Path) -> list[Contest]:
    """Lockstep's defaults on one GPU against each option that trades speed."""

    def training(*options: str) -> Timer:
        work = ("--model", "gpt2", "--global-batch", 64, "--dtype", "bf16", "--steps", 22)
        return lockstep_training(program, 1, *work, "--device", "cuda", *UNCHECKED, *options)

    default = training()
    epilogues = ("gelu", "gelu-grad", "bias-grad")
    options = [f"--disable-fast-paths {name}-epilogue" for name in epilogues]
    options += ["--nondeterministic-attention", "--recompute-light", "--micro-batch 16"]
    return [Contest(option, default, [training(*option.split())]) for option in options]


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

    def training(reduce: str, model: str, each: int, steps: int) -> Timer:
        work = (
            "--model",
            model,
            "--global-batch",
            2 * each,
            "--micro-batch",
            each,
            "--steps",
            steps,
        )
        return lockstep_training(program, 2, *work, "--reduce", reduce, *ONE_CPU_THREAD, *UNCHECKED)

    def logging(*options: str) -> Timer:
        """Whole runs, since the logs are written between the steps."""

        def timer(out: Path) -> float:
            train(program, 2, out, "--steps", 300, *ONE_CPU_THREAD, *UNCHECKED, *options)
            return float(1e3 * json.loads((out / "summary.json").read_text())["seconds"] / 300)

        return timer

    return [
        *(
            Contest(f"{option}, nano, {name}", logging(*work), [logging(*work, option)])
            # Their cost does not depend on the batch, and stands out from the noise of a tiny one.
            for name, work in (
                ("a usual step", ()),
                ("2 tokens", ("--seq-len=1", "--global-batch=2")),
            )
            for option in ("--noise-scale", "--tensorboard")
        ),
        *(
            Contest(
                f"ordered training of {work[0]}, 2 ranks",
                training("scatter", *work),
                [training("ordered", *work)],
            )
            for work in (("nano", 6, 40), ("mini", 4, 5))
        ),
        *(contest("the caller's buffers", ranks, PARAMS, *owners) for ranks in (1, 2)),
        *(
            contest("10,000 tensors", ranks, params, *counts)
            for params in (PARAMS, 10**7, 10**6)
            for ranks in (1, 2)
        ),
    ]


KINDS: dict[str, Callable[[argparse.Namespace, Path], list[Contest]]] = {
    "cpu": lambda args, scratch: [
        *step_contests(args.program, "fp32"),
        *step_contests(args.program, "bf16"),
        *training_contests(args.program, scratch, args.compile),
    ],
    "optimizer": lambda _, scratch: optimizer_contests(scratch),
    "torchrun": lambda _, scratch: torchrun_contests(scratch),
    "stages": lambda args, scratch: stage_contests(args.program, scratch),
    "packing": lambda args, scratch: packing_contests(args.program, scratch),
    "lora": lambda args, scratch: lora_contests(args.program, scratch),
    "muon": lambda args, scratch: muon_contests(args.program, scratch, args.text),
    "moments": lambda args, _: moment_contests(args.program),
    "overheads": lambda args, _: overhead_contests(args.program),
    "gpu": lambda args, scratch: gpu_contests(args.program, scratch, rehearsal=False),
    "gpu-options": lambda args, _: gpu_option_contests(args.program),
    "rehearsal": lambda args, scratch: gpu_contests(args.program, scratch, rehearsal=True),
}


def measure(contests: list[Contest]) -> dict[Timer, float]:
    """One round, in which a timer that several contests share runs once."""
    times = {}
    for contest in contests:
        for timer in (contest.ours, *contest.theirs, contest.limit):
            if timer is not None and timer not in times:
                with tempfile.TemporaryDirectory() as scratch:
                    times[timer] = timer(Path(scratch))
    return times


def report(contest: Contest, rounds: list[dict[Timer, float]]) -> None:
    pairs = [(times[contest.ours], min(map(times.__getitem__, contest.theirs))) for times in rounds]
    ours, theirs = (statistics.median(times) for times in zip(*pairs, strict=True))
    ratios = [their_ms / our_ms for our_ms, their_ms in pairs]
    ratio = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    row = f"| {contest.name} | {ours:.2f} | {theirs:.2f} | {ratio} |"
    if limit := contest.limit:
        row += f" {statistics.median(times[limit] / times[contest.ours] for times in rounds):.0%} |"
    print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=HERE.parent / "build/release/bin/lockstep")
    parser.add_argument("--contests", choices=KINDS, default="cpu")
    parser.add_argument(
        "--warm-up", action="store_true", help="only run PyTorch, to fill its caches"
    )
    parser.add_argument("--compile", action="store_true", help="on the CPU, try torch.compile too")
    parser.add_argument("--text", type=Path, default="tinyshakespeare.txt", help="for Muon")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the contests whose name contains this")
    args = parser.parse_args()

    if args.contests in ("overheads", "gpu-options"):
        print("| Case | Without it, ms | With it, ms | Ratio |\n|---|---|---|---|")
    else:
        print(
            "| Work | Lockstep, ms | PyTorch, ms | Speed-up | Of the limit |\n|---|---|---|---|---|"
        )
    with tempfile.TemporaryDirectory() as scratch:
        contests = KINDS[args.contests](args, Path(scratch))
        chosen = (contest for contest in contests if args.only in contest.name)
        # Contests that share a timer share their rounds.
        shared = attrgetter("ours" if args.contests == "gpu-options" else "theirs")
        for _, alike in itertools.groupby(chosen, shared):
            group = list(alike)
            if args.warm_up:
                measure([Contest("", group[0].theirs[0], group[0].theirs)])
                continue
            rounds = [measure(group) for _ in range(args.rounds)]
            for contest in group:
                report(contest, rounds)


if __name__ == "__main__":
    main()
