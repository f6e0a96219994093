"""Fit a convolutional classifier of digits with a `Trainer`, resume from its checkpoint, and validate the best."""

import tempfile
from typing import Any

import pytorch_lightning as pl
import torch
from material import digits, show
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import Accuracy


class Classifier(pl.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.accuracy = Accuracy("multiclass", num_classes=10)
        self.net = nn.Sequential(
            nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, width, 3, bias=False), nn.BatchNorm2d(width), nn.Tanh(),
            nn.Flatten(), nn.Dropout(0.1), nn.Linear(36 * width, 10),
        )  # fmt: skip

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.accuracy(self.net(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), 3e-3)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)]


pl.seed_everything(0, verbose=False)
training, held_out = random_split(TensorDataset(*map(torch.from_numpy, digits())), [0.8, 0.2])
loaders = DataLoader(training, 32, shuffle=True), DataLoader(held_out, 128)
with tempfile.TemporaryDirectory() as folder:
    for epochs, resumed in (4, None), (8, f"{folder}/last.ckpt"):
        keeper = pl.callbacks.ModelCheckpoint(folder, monitor="loss", save_last=True)
        trainer = pl.Trainer(
            accelerator="cpu", max_epochs=epochs, gradient_clip_val=1.0, callbacks=[keeper],
            logger=pl.loggers.CSVLogger(folder), enable_progress_bar=False,
        )  # fmt: skip
        trainer.fit(Classifier(16), *loaders, ckpt_path=resumed)
        show(f"after {epochs} epochs", trainer.callback_metrics["loss"], trainer.callback_metrics["accuracy"])
    best = Classifier.load_from_checkpoint(keeper.best_model_path)
    show("best", trainer.validate(best, loaders[1], verbose=False)[0]["accuracy"])
