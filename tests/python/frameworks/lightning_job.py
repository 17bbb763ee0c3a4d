import lightning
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
from lightning.pytorch.plugins import MixedPrecision

if not IS_STOCK:
    from lockstep.lightning import LockstepStrategy
    from lockstep.torch import ShardedAdamW

RANKS = 1 if IS_STOCK else 2


class Automatic(lightning.LightningModule):
    def __init__(self, own=None):
        super().__init__()
        self.model, self.own = None, own

    def configure_model(self):
        self.model = Bigrams(seed=self.global_rank)

    def training_step(self, batch):
        with torch.autocast("cpu", enabled=False):  # Only the scaler is compared.
            return loss_of(self.model, batch, RANKS)

    def configure_optimizers(self):
        if self.own and not IS_STOCK:
            optimizer = ShardedAdamW(self.named_parameters(), **ADAMW, **self.own)
        else:
            optimizer = torch.optim.AdamW(self.parameters(), **ADAMW)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Automatic):
    """Two optimizers, and accumulation of which the strategy is not told."""

    def __init__(self, optimizers):
        super().__init__()
        self.automatic_optimization, self.count = False, optimizers

    def training_step(self, batch, number):
        self.manual_backward(loss_of(self.model, batch, RANKS) / ACCUMULATE)
        if (number + 1) % ACCUMULATE == 0:
            for optimizer in self.optimizers() if self.count > 1 else [self.optimizers()]:
                self.clip_gradients(optimizer, 0.05, "norm")
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        parameters = list(self.parameters())
        return [torch.optim.AdamW(parameters[i :: self.count], **ADAMW) for i in range(self.count)]


def train(module, epochs=2, save=None, resume=None, **settings):
    if module.automatic_optimization:
        settings = {"accumulate_grad_batches": ACCUMULATE, "gradient_clip_val": 0.2} | settings
    trainer = lightning.Trainer(
        strategy="auto" if IS_STOCK else LockstepStrategy(),
        accelerator="cpu",
        devices=RANKS,
        max_epochs=epochs,
        barebones=True,
        **settings,
    )
    data = rows()
    sampler = torch.utils.data.DistributedSampler(data, RANKS, trainer.global_rank, shuffle=False)
    loader = torch.utils.data.DataLoader(data, STEP_ROWS // ACCUMULATE // RANKS, sampler=sampler)
    trainer.fit(module, loader, ckpt_path=resume)
    assert IS_STOCK or all(isinstance(each, ShardedAdamW) for each in trainer.optimizers)
    if save:
        module.double().float()  # As Lightning moves it off a GPU.
        trainer.save_checkpoint(save)
    scale = trainer.scaler.get_scale() if trainer.scaler else 1
    return weights_of(trainer.strategy.model) | {"scale": scale}


def scaled(initial):
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=initial))


by_value = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}
keep(
    {
        "saved": train(Automatic(), 1, save=FOLDER / "saved.ckpt"),
        "resumed": train(Automatic(), resume=FOLDER / "saved.ckpt"),
        "resumed from stock": train(Automatic(), resume=ROOT / "stock" / "saved.ckpt"),
        "stage 2": train(Automatic(own={"zero": 2})),
        "by value": train(Automatic(), **by_value),
        "scaled": train(Automatic(), 1, plugins=scaled(128), save=FOLDER / "scaled.ckpt"),
        "scaled, resumed": train(Automatic(), plugins=scaled(4), resume=FOLDER / "scaled.ckpt"),
        "manual": train(Manual(1)),
        "two optimizers": train(Manual(2)),
    }
)
