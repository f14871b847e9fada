import json
import sys
import time
from pathlib import Path

import torch
from transformers import Trainer, TrainingArguments


class Regression(torch.nn.Linear):
    def forward(self, x, labels):
        time.sleep(0.1)
        return {"loss": (super().forward(x) - labels).square().mean()}


folder, steps = Path(sys.argv[1]), int(sys.argv[2])
torch.manual_seed(0)
data = [{"x": torch.randn(4), "labels": torch.randn(1)} for _ in range(64)]
arguments = TrainingArguments(
    folder, max_steps=steps, save_steps=20, use_cpu=True, report_to=[], disable_tqdm=True
)
trainer = Trainer(Regression(4, 1), arguments, train_dataset=data)
saves = sorted(folder.glob("checkpoint-*/trainer_state.json"), key=lambda f: f.stat().st_mtime)
resumed = str(saves[-1].parent) if saves else None
trainer.train(resume_from_checkpoint=resumed)
result = {
    "rank": arguments.process_index,
    "size": arguments.world_size,
    "weights": float(trainer.model.weight.detach().sum()),
    "steps": trainer.state.global_step,
    "resumed": resumed,
}
sys.stdout.write(f"RESULT {json.dumps(result)}\n")
time.sleep(1)  # torch aborts if a Gloo thread lets go of a tensor while Python shuts down
