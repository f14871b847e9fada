"""A Hugging Face project with no line of Paceline's. A tiny Llama learns the bytes of a text."""

import argparse
import os

import torch
from tinylm.data import read_windows
from tinylm.model import tiny_llama
from transformers import Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.003)
parser.add_argument("--steps", type=int, default=150)
options = parser.parse_args()

# A real project would fetch a gated model with it.
print("A token for the Hub is", "set." if os.environ.get("HF_TOKEN") else "not set.")
torch.manual_seed(0)
arguments = TrainingArguments(
    "output",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=4,
    learning_rate=options.lr,
    max_steps=options.steps,
    logging_steps=10,
    disable_tqdm=True,
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(tiny_llama(), arguments, train_dataset=read_windows("data/sample text.txt"))
trainer.train()
print(f"Trained for {trainer.state.global_step} steps.")
