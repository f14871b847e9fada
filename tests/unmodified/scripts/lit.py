import json
import sys
import time

import lightning
import torch


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


torch.manual_seed(0)
model, loader = Regression(), torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=4)
trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", num_nodes=int(sys.argv[1]), max_epochs=1, barebones=True
)
trainer.fit(model, loader)
weights = float(model.layer.weight.detach().sum())
result = {"rank": trainer.global_rank, "size": trainer.world_size, "weights": weights}
sys.stdout.write(f"RESULT {json.dumps(result)}\n")
time.sleep(1)  # torch aborts if a Gloo thread lets go of a tensor while Python shuts down
