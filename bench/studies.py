"""Measures what docs/performance.md says of Lockstep alone, on CPU ranks."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from compare import HERE, ONE_CPU_THREAD, UNCHECKED, config_of, launch, lora_work, torchrun, train

MIB = 2**20


def run_training(program: Path, ranks: int, *options: object) -> tuple[list[Any], Any]:
    """Its metrics and its summary."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch)
        train(program, ranks, out, *ONE_CPU_THREAD, "--checkpoint-every", 0, *options)
        lines = (out / "metrics.jsonl").read_text().splitlines()
        return list(map(json.loads, lines)), json.loads((out / "summary.json").read_text())


def growth(program: Path) -> None:
    """The guarded step at three sizes."""
    print("| Parameters | ns each | Resident bytes each |\n|---|---|---|")
    for params in (33_000_000, 110_000_000, 330_000_000):
        work = ("--params", params, "--steps", 7, "--no-check", "--json", *ONE_CPU_THREAD)
        result = json.loads(launch(2, program, "bench", "step", *work))
        each = result["peak_rss_bytes"] / params
        print(f"| {params:,} | {result['ns_per_param']:.2f} | {each:.2f} |", flush=True)


def checks(program: Path) -> None:
    """The share of 1,000 steps that the three default checks and two comparisons take."""
    for model, batch, steps in (("nano", 12, 1000), ("mini", 8, 9)):
        # A short run has them more often, and stands for the long one.
        period = 500 if steps == 1000 else 4
        periods = ("--check-every", period, "--compare-every", period)
        work = ("--model", model, "--global-batch", batch, "--steps", steps, *periods)
        metrics, _ = run_training(program, 2, *work)
        checking = sum(step["phase_ms"]["check"] for step in metrics)
        usual = statistics.median(step["step_ms"] for step in metrics)
        print(f"{model}: {checking:.0f} ms, or {checking / (1000 * usual):.2%}", flush=True)


def check_growth(program: Path) -> None:
    """One default check, at 11M and at 124M parameters."""
    for model in ("mini", "gpt2"):
        work = ("--model", model, "--global-batch", 2, "--seq-len", 64, "--steps", 3)
        metrics, _ = run_training(program, 2, *work, "--check-every", 1, "--compare-every", 0)
        print(f"{model}: {statistics.median(step['phase_ms']['check'] for step in metrics):.0f} ms")


def lora_memory(program: Path) -> None:
    """A rank's peak with LoRA on SmolLM2-135M, and in full fine-tuning."""
    with tempfile.TemporaryDirectory() as scratch:
        for rank in (16, 0):
            _, summary = run_training(program, 2, *lora_work(Path(scratch)), "--lora-rank", rank)
            print(f"--lora-rank {rank}: {summary['peak_rss_bytes'] / MIB:.0f} MiB", flush=True)


def published_runs(program: Path) -> None:
    """What `plan --gpu h100` predicts for runs whose speed others have published."""

    def qwen(folder: str, *sizes: int) -> Path:
        names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        rest = {"model_type": "qwen2", "num_key_value_heads": 2, "tie_word_embeddings": True}
        config = Path(folder, f"{sizes[0]}.json")
        config.write_text(json.dumps(dict(zip(names, sizes, strict=True)) | rest))
        return config

    with tempfile.TemporaryDirectory() as scratch:
        for name, model, seq_len, ranks, batch, published in (
            ("GPT-2 124M", "gpt2", 1024, 8, 512, 468_000),
            ("Qwen2.5-0.5B", qwen(scratch, 896, 4864, 24, 14), 1024, 1, 512, 149_000),
            ("Qwen2.5-1.5B", qwen(scratch, 1536, 8960, 28, 12), 1024, 1, 512, 59_000),
            ("Llama 3.1 8B", "llama3-8b", 8192, 8, 16, 6667),
        ):
            work = ("--model", model, "--seq-len", seq_len, "--global-batch", batch)
            plan = launch(1, program, "plan", "--gpu", "h100", "--json", "--ranks", ranks, *work)
            each = json.loads(plan)["rows"][0]["tokens_per_s"] / ranks
            print(f"| {name} | {published:,} | {each:,.0f} | {each / published - 1:+.0%} |")


def llama_config(folder: Path, layers: int, width: int) -> Path:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": 8}
    rest = {"intermediate_size": width * 21 // 8, "vocab_size": 256, "max_position_embeddings": 64}
    config = folder / "config.json"
    config.write_text(json.dumps({"model_type": "llama", **sizes, **rest}))
    return config


def sharded_memory(program: Path) -> None:
    """A Llama of 50M on 8 ranks, from first weights through a check, a save and the export."""
    with tempfile.TemporaryDirectory() as scratch:
        model = ("--model", llama_config(Path(scratch), 16, 512), "--global-batch", 8)
        work = (*model, "--steps", 2, "--checkpoint-every", 2, "--transport", "messages")
        for stage in (1, 2, 3):
            _, summary = run_training(program, 8, *work, "--zero", stage)
            print(
                f"stage {stage}, {summary['parameters']:,} parameters: "
                f"{summary['state_bytes_per_rank'] / summary['parameters']:.3f} bytes each, "
                f"{summary['staging_bytes_per_rank'] / MIB:.0f} MiB of staging, "
                f"{summary['peak_rss_bytes'] / MIB:.0f} MiB resident",
                flush=True,
            )


def trainer_memory(_program: Path) -> None:
    """transformers' Trainer on two ranks, under DDP and with Lockstep."""
    print("| Model | Trainer | Peak, MiB | Gradients held |\n|---|---|---|---|")
    for model, seq_len, batch in (("mini", 256, 4), ("gpt2", 64, 1)):
        for name, options in ("DDP", ()), ("zero=1", ("--zero", 1)), ("zero=2", ("--zero", 2)):
            with tempfile.TemporaryDirectory() as scratch:
                work = (
                    "--config",
                    config_of(model, seq_len, Path(scratch)),
                    "--micro-batch",
                    batch,
                )
                result = torchrun(2, "trainer_peer.py", *work, "--steps", 1, *options)
            peak, held = result["peak_rss_bytes"] / MIB, result["gradients_held"]
            print(f"| {model} | {name} | {peak:.0f} | {held:.0%} |", flush=True)


def scale_counts(program: Path) -> None:
    """What the busiest rank does under ZeRO-3, with a Llama of 1.6M and 256 data files."""
    print("| Part | Ranks | Messages | KiB | Collectives | Files opened |\n" + "|---" * 6 + "|")
    for ranks in (4, 16, 64):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (folder / "data").mkdir()
            for part in range(256):
                (folder / "data" / f"{part}.txt").write_text(f"Part {part}. " * 40)
            arguments = (folder / "data", llama_config(folder, 2, 256), folder, 3)
            print(launch(ranks, program.with_name("count_scale"), *arguments), end="", flush=True)


def plan(program: Path) -> None:
    """Predictions, from doctor's figures taken just before, against runs."""
    print("| Run | Step, ms | Predicted | Peak, MiB | Predicted |\n|---|---|---|---|---|")
    for ranks, steps, options in (
        (1, 30, "--model nano --global-batch 12"),
        (2, 30, "--model nano --global-batch 12"),
        (1, 4, "--model mini --global-batch 8"),
        (2, 5, "--model mini --global-batch 8"),
        (2, 5, "--model mini --global-batch 8 --dtype bf16 --recompute"),
        (2, 5, "--model mini --global-batch 8 --reduce ordered --zero 0"),
        (2, 3, "--model gpt2 --global-batch 2 --seq-len 256 --check-every 0"),
    ):
        with tempfile.NamedTemporaryFile("w") as machine:
            machine.write(launch(2, program, "doctor", "--json", *ONE_CPU_THREAD))
            machine.flush()
            words = ("--machine", machine.name, "--ranks", ranks, "--json", *options.split())
            [guess] = json.loads(launch(1, program, "plan", *words))["rows"]
        metrics, summary = run_training(program, ranks, "--steps", steps, *options.split())
        time, peak = (
            statistics.median(step["step_ms"] for step in metrics[2:]),
            summary["peak_rss_bytes"],
        )
        print(
            f"| `{options}`, {ranks} rank(s) | {time:.0f} | {guess['step_ms'] / time - 1:+.0%} "
            f"| {peak / MIB:.0f} | {guess['memory_bytes'] / peak - 1:+.0%} |",
            flush=True,
        )


def overlap(program: Path) -> None:
    """Runs `slowed_link` on two hosts that are network namespaces."""
    command = [str(HERE.parent / "tests/launch/on-two-hosts"), sys.executable, __file__]
    subprocess.run([*command, "slowed_link", "--program", program], check=True)


def slowed_link(program: Path) -> None:
    def phases(*options: object) -> Any:
        hosts = ["--hosts", "192.0.2.1:1,192.0.2.2:1", "--network", "192.0.2.0/24"]
        work = ("--model", "mini", "--global-batch", 8, "--steps", 6, *UNCHECKED, *options)
        with tempfile.TemporaryDirectory() as out:
            data = ("--data", __file__, "--val-fraction", 0, "--out", out, *ONE_CPU_THREAD)
            launch(
                1, HERE.parent / "launch/run", *hosts, "--program", program, "train", *data, *work
            )
            steps = list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))[2:]
        names = steps[0]["phase_ms"]
        times = {
            name: statistics.median(step["phase_ms"][name] for step in steps) for name in names
        }
        return times | {"bytes": steps[0]["bytes_sent"]}

    free = phases("--no-overlap")
    bits = round(8e3 * free["bytes"] / 2 / free["backward"])  # Half of the bytes are gradients.
    limit = f"root tbf rate {bits}bit burst 256kb latency 100ms".split()
    second = ["nsenter", "--target", os.environ["SECOND_HOST"], "--net"]
    subprocess.run(["tc", "qdisc", "add", "dev", "veth1", *limit], check=True)
    subprocess.run([*second, "tc", "qdisc", "add", "dev", "veth2", *limit], check=True)
    print(f"At {bits / 1e6:.0f} Mbit/s, backward + communication in ms:")
    for _ in range(3):
        after, during = phases("--no-overlap"), phases()
        saved = sum(after[name] - during[name] for name in ("backward", "communication"))
        times = (f"{one['backward']:.0f} + {one['communication']:.0f}" for one in (after, during))
        print(f"{' becomes '.join(times)}: {saved / after['communication']:.0%} hidden", flush=True)


def main() -> None:
    at_scale = (check_growth, sharded_memory, trainer_memory, scale_counts)
    each = (growth, checks, plan, published_runs, lora_memory, overlap, slowed_link, *at_scale)
    studies = {study.__name__: study for study in each}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--program", type=Path, default=HERE.parent / "build/release/bin/lockstep")
    args = parser.parse_args()
    studies[args.study](args.program.resolve())


if __name__ == "__main__":
    main()
