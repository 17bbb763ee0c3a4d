import pytest
import torch
from common import (
    ACCUMULATE,
    ADAMW,
    FOLDER,
    IS_STOCK,
    ROOT,
    STEP_ROWS,
    Bigrams,
    keep,
    loss_of,
    rows,
    weights_of,
)

if IS_STOCK:
    from accelerate import Accelerator
else:
    import lockstep
    from lockstep.accelerate import Accelerator
    from lockstep.torch import ShardedAdamW


def by_norm(accelerator, model):
    return accelerator.clip_grad_norm_(model.parameters(), 0.2)


def by_value(accelerator, model):
    accelerator.clip_grad_value_(model.parameters(), 0.01)


def one_layer(accelerator, model):
    return accelerator.clip_grad_norm_(model[2].parameters(), 0.01, norm_type=torch.inf)


def train(epochs=2, clip=by_norm, own=None, scaled=False, save=None, resume=None, overflow=None):
    accelerator = Accelerator(gradient_accumulation_steps=ACCUMULATE)
    if scaled:  # As mixed_precision="fp16" would on a GPU.
        accelerator.scaler = torch.amp.GradScaler("cpu")
        accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(optimizer.optimizer)
    ranks, model = accelerator.num_processes, Bigrams(seed=accelerator.process_index)
    if own and not IS_STOCK:
        optimizer = ShardedAdamW(model.parameters(), **ADAMW, **own)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    # accelerate steps a scheduler once for each rank.
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8 ** (step / ranks))
    loader = torch.utils.data.DataLoader(rows(), STEP_ROWS // ACCUMULATE // ranks)
    optimizer, model, loader, scheduler = accelerator.prepare(optimizer, model, loader, scheduler)
    assert IS_STOCK or isinstance(optimizer.optimizer, ShardedAdamW)
    if resume:
        accelerator.load_state(resume)
        if resume.parent.name == "stock":  # Its scheduler has counted for one rank.
            scheduler.scheduler.last_epoch *= ranks
    norms, skips = [], []
    for _ in range(epochs):
        for batch in loader:
            with accelerator.accumulate(model):
                is_spoiled = len(skips) == overflow and accelerator.is_last_process
                accelerator.backward(loss_of(model, batch, ranks) * (1e38 if is_spoiled else 1))
                norm = clip(accelerator, model) if accelerator.sync_gradients else None
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                skips.append(accelerator.optimizer_step_was_skipped)
                norms += [] if norm is None or skips[-1] else [norm.item()]
    for _ in range(2 if save else 0):  # The second replaces the first.
        accelerator.save_state(save)
    scale = accelerator.scaler.get_scale() if scaled else 1
    return weights_of(model) | {"norms": norms, "skips": skips, "scale": scale}


def check_refusals():
    accelerator, model = Accelerator(), Bigrams(seed=0)
    with pytest.raises(lockstep.UsageError, match="the model before its optimizer"):
        accelerator.prepare(torch.optim.AdamW(model.parameters()))
    for other in (torch.optim.SGD, torch.optim.Adam):
        with pytest.raises(lockstep.OptionError, match=other.__name__):
            accelerator.prepare(model, other(model.parameters(), weight_decay=0.1))
    with pytest.raises(lockstep.UsageError, match="no optimizer has been prepared"):
        accelerator.backward(model[0].weight.sum())
    optimizer = accelerator.prepare(torch.optim.Adam(model.parameters()))
    with pytest.raises(lockstep.UsageError, match="consolidate_state_dict"):
        optimizer.state_dict()

    import accelerate

    with pytest.raises(lockstep.UsageError, match=r"lockstep\.accelerate\.Accelerator"):
        accelerate.Accelerator().prepare(ShardedAdamW(Bigrams(seed=0).parameters()))


results = {
    "saved": train(1, save=FOLDER / "saved"),
    "resumed": train(1, resume=FOLDER / "saved"),
    "resumed from stock": train(1, resume=ROOT / "stock" / "saved"),
    "stage 2": train(own={"zero": 2}),
    "by value": train(clip=by_value),
    "one layer": train(clip=one_layer),
    "scaled": train(1, scaled=True, overflow=1, save=FOLDER / "scaled"),
    "scaled, by value": train(clip=by_value, scaled=True, overflow=1),
    "scaled, from stock": train(1, scaled=True, resume=ROOT / "stock" / "scaled"),
}
assert min(results["saved"]["norms"]) > 0.2 and results["scaled"]["skips"] == [False, True, False]
if not IS_STOCK:
    check_refusals()
keep(results)
