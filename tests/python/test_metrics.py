"""The noise scale and the layers' norms against PyTorch, and the events in TensorBoard's reader."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from launchers import lockstep
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

FIXTURES = Path(__file__).parents[1] / "fixtures/parity"
TEXT = torch.tensor(list((FIXTURES / "text.txt").read_bytes()))
RUN = ["train", "--model", FIXTURES / "start", "--data", FIXTURES / "text.txt", "--out=run"]
RUN += ["--seq-len=20", "--global-batch=11", "--micro-batch=2", "--no-shuffle", "--noise-scale"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def metrics():
    return [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]


def events():
    reader = EventAccumulator("run/tensorboard", {"scalars": 0}, purge_orphaned_data=False)
    return reader.Reload()


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (4, ["--zero=0"]),
        (2, ["--dtype=fp16", "--loss-scale=256"]),
        (1, ["--zero=2"]),
        (4, ["--zero=3", "--shard-ranks=2"]),
        (3, ["--reduce=ordered"]),
    ],
)
def test_the_noise_scale_and_the_layers_norms_are_pytorchs(ranks, options):
    job = [*RUN, *options, "--steps=4", "--lr=0", "--tensorboard", "--resume"]
    lockstep(ranks, *job, "--stop-after=2")
    lockstep(ranks, *job)
    model = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "start")

    def squared_norm(batch, part=model):
        model.zero_grad()
        model(batch, labels=batch).loss.backward()
        return sum(weight.grad.double().square().sum().item() for weight in part.parameters())

    is_by_rank = options[0] in ("--zero=0", "--dtype=fp16")
    layer = events().Scalars("layer_grad_norm/transformer.h.1")
    noise = signal = 0
    for logged, batch in zip(metrics(), TEXT.unfold(0, 21, 20).split(11), strict=False):
        small = batch.split(2)
        small = [torch.cat(small[rank::ranks]) for rank in range(ranks)] if is_by_rank else small
        s, g = sum(map(squared_norm, small)) / len(small), squared_norm(batch)
        b, whole = len(small) / sum(1 / (20 * len(each)) for each in small), 20 * 11
        signal = 0.99 * signal + 0.01 * (whole * g - b * s) / (whole - b)
        noise = 0.99 * noise + 0.01 * (s - g) / (1 / b - 1 / whole)
        tolerance = 1e-2 if "--dtype=fp16" in options else 1e-4
        assert logged["noise_scale"] == pytest.approx(noise / signal, rel=tolerance)
        expected = squared_norm(batch, model.transformer.h[1]) ** 0.5
        assert layer[logged["step"] - 1].value == pytest.approx(expected, rel=tolerance)


def test_tensorboard_has_each_metric_of_each_step_once_after_a_resume():
    job = [*RUN, "--steps=200", "--checkpoint-every=70", "--eval-every=50", "--eval-on-start"]
    job += ["--tensorboard", "--resume", "--skip-steps=3", "--keep=0"]
    lockstep(2, *job, "--stop-after=150")
    # As a kill would leave it: steps past the last checkpoint, and half a record.
    shutil.rmtree("run/checkpoints/step-00000150")
    [file] = Path("run/tensorboard").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    lockstep(2, *job)

    expected = {}
    for line in metrics():
        phases = {f"phase_ms/{name}": ms for name, ms in line.pop("phase_ms", {}).items()}
        for tag, value in (line | phases).items():
            if isinstance(value, int | float) and tag != "step":
                expected.setdefault(tag, []).append((line["step"], pytest.approx(float(value))))
    assert [step for step, _ in expected["tokens"]] == list(range(201))
    read = events()
    for tag, values in expected.items():
        assert [(event.step, event.value) for event in read.Scalars(tag)] == values, tag
    settings = json.loads(read.Tensors("settings")[0].tensor_proto.string_val[0])
    assert settings == json.loads(Path("run/summary.json").read_text())["settings"]


def test_a_resume_leaves_the_events_of_another_program_alone():
    job = [*RUN, "--steps=4", "--tensorboard", "--resume"]
    with SummaryWriter("run/tensorboard") as writer:
        writer.add_scalar("accuracy", 0.5, 100)
    [file] = Path("run/tensorboard").iterdir()
    file = file.rename(file.with_suffix(".0"))
    before = file.read_bytes()
    lockstep(1, *job, "--stop-after=2")
    lockstep(1, *job)
    assert file.read_bytes() == before
