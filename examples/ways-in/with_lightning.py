"""A LightningModule. Only the strategy is Paceline's.

torchrun --nproc-per-node 2 examples/ways-in/with_lightning.py
"""

import os

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import paceline


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch):
        x, y = batch
        loss = F.cross_entropy(self.layers(x), y)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_end(self):
        self.print(
            f"epoch {self.current_epoch + 1}: loss {self.trainer.callback_metrics['loss']:.3f}"
        )

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


lightning.seed_everything(0)
images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))

# The scheduler may choose the number of workers, so the script asks torchrun for it.
devices = int(os.environ["LOCAL_WORLD_SIZE"])
trainer = lightning.Trainer(
    strategy=paceline.lightning.PacelineStrategy(),
    devices=devices,
    num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
    max_epochs=3,
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Classifier(), DataLoader(digits, batch_size=32, shuffle=True))
