import contextlib
import copy
import sys

import pytest
import torch
from support import (
    BATCH,
    DEVICE,
    RANK,
    RANKS,
    SETTINGS,
    WORLD,
    Twins,
    assert_near,
    batch_at,
    own,
    perceptron,
    same_on_all_ranks,
    sharded,
    squared_output,
)
from torch import nn
from torch.optim import lr_scheduler

import lockstep
from lockstep.torch import LossScaling, ShardedAdamW


def convolutional():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.GroupNorm(2, 8),
        nn.SiLU(),
        nn.Conv2d(8, 16, 3, stride=2),
        nn.Flatten(),
        nn.Linear(64, 5),
    )


def train_past_a_nan(twins, batches, name):
    for step, batch in enumerate(batches):
        if step == 2:
            poison = twins.model.get_parameter(name).register_hook(
                lambda gradient: gradient * (torch.nan if RANK == RANKS - 1 else 1)
            )
            twins.backward(batch)
            poison.remove()
            twins.optimizer.step()
            assert twins.optimizer.report.skip_reason is lockstep.SkipReason.not_finite
            assert twins.optimizer.report.bad_tensor == name
        else:
            twins.step(batch)
            assert twins.optimizer.report.clip_factor < 1
    twins.assert_same()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_convolutional_net_follows_pytorch_past_a_nan(memory_format):
    twins = Twins(lambda: convolutional().to(memory_format=memory_format), max_norm=0.1)
    train_past_a_nan(twins, [batch_at(step, 3, 8, 8) for step in range(6)], "3.weight")
    assert twins.model[0].weight.is_contiguous(memory_format=memory_format)


def test_a_transformers_model_with_a_tied_head_follows_pytorch_past_a_nan():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = LlamaConfig(num_attention_heads=4, tie_word_embeddings=True, **sizes)
    twins = Twins(
        lambda: LlamaForCausalLM(config),
        lambda model, tokens: model(tokens, labels=tokens).loss,
        max_norm=0.1,
    )
    assert twins.model.lm_head.weight is twins.model.model.embed_tokens.weight
    batches = [(batch_at(step, 9) * 1000).long() % 50 for step in range(6)]
    train_past_a_nan(twins, batches, "model.layers.1.mlp.up_proj.weight")


def test_the_defaults_are_those_of_adamw():
    weight = nn.Parameter(torch.ones(2))
    assert ShardedAdamW([weight], world=WORLD).defaults == torch.optim.AdamW([weight]).defaults


@pytest.mark.parametrize(
    "options",
    [
        {"overlap": False},
        {"sharded": False},
        {"bucket_size": None},
        {"loss_scaling": True},
        {"adamw": {"amsgrad": True, "betas": (0.5, 0.5)}},
        {"adamw": {"maximize": True, "lr": torch.tensor(0.02, device="cpu")}},
    ],
    ids=str,
)
def test_options(options):
    twins = Twins(max_norm=0.5, **options)
    twins.train()
    twins.assert_same()


def test_groups_follow_a_scheduler_of_rates_and_betas():
    def groups(model):
        return [
            {"params": [model[0].weight, model[2].weight], "amsgrad": True},
            {"params": [model[0].bias, model[2].bias], "weight_decay": 0, "eps": 1e-3},
        ]

    twins = Twins(parameters=groups)
    schedulers = [
        lr_scheduler.OneCycleLR(each, [0.01, 0.05], total_steps=8)
        for each in (twins.optimizer, twins.adamw)
    ]
    for step in range(6):
        twins.step(batch_at(step))
        for scheduler in schedulers:
            scheduler.step()
    twins.assert_same()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation(set_to_none):
    twins = Twins(max_norm=0.5)
    for step in range(3):
        twins.optimizer.zero_grad(set_to_none)
        for last, half in enumerate(own(batch_at(step)).chunk(2)):
            with contextlib.nullcontext() if last else twins.optimizer.no_sync():
                (squared_output(twins.model, half) / 2).backward()
        twins.optimizer.step()
        twins.step_alone(batch_at(step))
    twins.assert_same()


def test_counts_weigh_uneven_shares_and_a_closure_is_called():
    twins = Twins()
    for step in range(3):
        rows = batch_at(step).tensor_split(list(range(1, RANKS)))[RANK]

        def closure(rows=rows):
            twins.optimizer.zero_grad()
            (squared_output(twins.model, rows) * len(rows)).backward()
            return len(rows)

        assert twins.optimizer.step(closure, count=len(rows)) == len(rows)
        assert twins.optimizer.report.count == BATCH
        twins.step_alone(batch_at(step))
    twins.assert_same()


class Routed(nn.Module):
    """`rare` serves the rows whose first element is 9."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.common, self.rare, self.never = (nn.Linear(8, 3) for _ in range(3))

    def forward(self, rows):
        output, chosen = self.common(self.frozen(rows)), rows[:, :1] == 9
        return output + chosen * self.rare(rows) if chosen.any() else output


def test_frozen_and_unused_parameters():
    twins = Twins(Routed)
    for step, row in enumerate([0, None, BATCH - 1, None, 0]):
        batch = batch_at(step)
        if row is not None:
            batch[row, 0] = 9
        twins.step(batch)
    twins.assert_same()
    assert torch.equal(twins.model.never.weight, twins.start.never.weight)


def test_a_parameter_is_frozen_for_a_while():
    twins = Twins()
    for step in range(4):
        for model in (twins.model, twins.alone):
            model[0].requires_grad_(step >= 2)
        twins.step(batch_at(step))
    twins.assert_same()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_parameters_follow_fp32_masters(dtype):
    start = torch.linspace(1, 2, 3000).to(dtype)
    weight, master = nn.Parameter(start.clone()), nn.Parameter(start.float())
    optimizer, adamw = sharded([weight], lr=1e-4), torch.optim.AdamW([master], **SETTINGS)
    adamw.param_groups[0]["lr"] = 1e-4  # Each update is under half a last place.
    gradients = batch_at(0, 3000).to(dtype)[:RANKS]
    for _ in range(50):
        weight.grad, master.grad = gradients[RANK], gradients.float().mean(0)
        optimizer.step()
        adamw.step()
    assert (weight != start).float().mean() > 0.9
    assert (weight != master.to(dtype)).float().mean() < 0.01
    optimizer.consolidate_state_dict()
    if RANK == 0:
        ours = optimizer.state_dict()["lockstep_masters"][0]
        assert_near(ours - start.cpu(), master - start, "the masters", 1e-3)


def test_autocast_backs_off_from_an_overflow_and_grows_again():
    def loss(model, batch):
        with torch.autocast(DEVICE, torch.float16):
            return squared_output(model, batch)

    twins = Twins(loss=loss, loss_scaling=LossScaling(2**24, growth_interval=2), max_norm=1)
    reports = []
    for step in range(16):
        twins.backward(batch_at(step))
        twins.optimizer.step()
        reports.append(twins.optimizer.report)
        if not reports[-1].skipped:
            norm = twins.step_alone(batch_at(step))
            assert_near(torch.tensor(reports[-1].grad_norm), norm, "the norm", 1e-2)

    scale, clean = 2**24, 0
    for report in reports:
        assert report.loss_scale == scale
        clean = 0 if report.skipped else clean + 1
        scale *= 0.5 if report.skipped else 2 if clean % 2 == 0 else 1
    assert reports[0].skipped
    assert not all(report.skipped for report in reports[-4:])


def test_one_ranks_skip_or_stop_reaches_all():
    twins = Twins()
    twins.backward(batch_at(9))
    twins.optimizer.step(skip=RANK == RANKS - 1, stop=RANK == 0)
    assert twins.optimizer.report.skip_reason is lockstep.SkipReason.requested
    assert twins.optimizer.report.stop_requested
    twins.train()
    twins.assert_same()


@pytest.mark.parametrize("owner", ["optimizer", "model"])
def test_a_backward_pass_that_is_dropped_leaves_no_trace(owner):
    twins = Twins()
    for step in range(2):
        for batch in (batch_at(9), batch_at(step)):
            getattr(twins, owner).zero_grad()
            squared_output(twins.model, own(batch)).backward()
        twins.optimizer.step()
        twins.step_alone(batch_at(step))
    twins.assert_same()


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("then_steps", [True, False])
def test_ranks_stay_in_step_when_one_drops_its_batch(overlap, set_to_none, then_steps):
    twins = Twins(overlap=overlap, check_every=0, compare_every=0)
    twins.backward(batch_at(9))
    if RANK == 0:
        twins.optimizer.zero_grad(set_to_none)
    if RANK > 0 or then_steps:
        twins.optimizer.step()
    assert twins.optimizer.report.skip_reason is lockstep.SkipReason.requested
    twins.train()
    twins.assert_same()


def test_a_step_that_is_interrupted_as_it_returns_is_whole():
    def interrupt(frame, event, _):
        if frame.f_code.co_name == "publish_weights":
            raise KeyboardInterrupt

    twins = Twins(lambda: convolutional().to(memory_format=torch.channels_last))
    twins.backward(batch_at(0, 3, 8, 8))
    with pytest.raises(KeyboardInterrupt):
        sys.settrace(interrupt)
        twins.optimizer.step()
    twins.optimizer.consolidate_state_dict()
    twins.step_alone(batch_at(0, 3, 8, 8))
    twins.assert_same()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_the_program_loads_are_kept(dtype):
    model = convolutional().to(dtype, memory_format=torch.channels_last)
    optimizer = sharded(model.parameters(), lr=0)
    torch.manual_seed(7)
    loaded = convolutional().to(dtype)
    model.load_state_dict(loaded.state_dict())
    squared_output(model, batch_at(0, 3, 8, 8).to(dtype)).backward()
    optimizer.step()
    assert all(map(torch.equal, model.parameters(), loaded.parameters()))


def test_weights_and_buffers_are_broadcast():
    model = nn.BatchNorm1d(8)
    model.running_mean += RANK + 1
    optimizer = sharded(model.parameters(), buffers_of=model)
    assert (model.running_mean == 1).all()

    expected = copy.deepcopy(model)
    expected(batch_at(0).chunk(RANKS)[0])
    model(own(batch_at(0)))
    optimizer.broadcast_buffers()
    assert torch.equal(model.running_var, expected.running_var)

    nn.init.constant_(model.weight, RANK + 5)
    optimizer.broadcast_weights()
    assert (model.weight == 5).all()


def test_a_new_optimizer_takes_over_from_an_old_one():
    model = perceptron()
    old, new = sharded(model.parameters()), sharded(model.parameters())
    for step in range(2):
        new.zero_grad()
        squared_output(model, own(batch_at(step))).backward()
        new.step()
    old.close()
    assert same_on_all_ranks(model[0].weight)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_the_current_stream_is_followed():
    twins = Twins()
    for step in range(4):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)  # Work on any other stream would overtake this one's.
            twins.step(batch_at(step))
        torch.cuda.current_stream().wait_stream(stream)
    twins.assert_same()


def test_a_spike_is_skipped_and_traced():
    model = nn.Linear(3, 2)
    optimizer = sharded(model.named_parameters(), skip_spikes=6)
    for step, bias in enumerate([1] * 70 + [100]):
        before = model.weight.detach().clone()
        optimizer.zero_grad()
        ((1 + step % 3 / 10) * model.weight.sum() + bias * model.bias.sum()).backward()
        optimizer.step()
        assert optimizer.report.skipped == torch.equal(model.weight, before) == (bias > 1)
    assert optimizer.report.spike.rises[0] == ("bias", pytest.approx(100))


@pytest.mark.parametrize("options", [{}, {"zero": 2, "accumulate": 2}])
@pytest.mark.parametrize("is_counted", [False, True])
def test_the_noise_scale_is_that_of_the_small_batches(options, is_counted):
    torch.manual_seed(0)
    model = perceptron()
    alone = copy.deepcopy(model)
    optimizer = sharded(model.named_parameters(), noise_scale=True, **options)
    passes = options.get("accumulate", 1)
    batches = batch_at(0).chunk(RANKS * passes)
    for batch in batches[RANK::RANKS]:
        (squared_output(model, batch) * (len(batch) if is_counted else 1 / passes)).backward()
    optimizer.step(count=12 // RANKS if is_counted else None)
    if len(batches) == 1:
        assert optimizer.report.noise_scale is None
        return

    def squared_norm(batch):
        gradients = torch.autograd.grad(squared_output(alone, batch), alone.parameters())
        return sum(each.double().square().sum().item() for each in gradients)

    small, whole = sum(map(squared_norm, batches)) / len(batches), squared_norm(batch_at(0))
    size = len(batches[0]) if is_counted else 1
    total = size * len(batches)
    signal = (total * whole - size * small) / (total - size)
    noise = (small - whole) / (1 / size - 1 / total)
    assert optimizer.report.noise_scale == pytest.approx(noise / signal, rel=1e-3)
