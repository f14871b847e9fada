"""Fine-tunes DistilGPT2 on GSM8K, with no line of Paceline's. Rank 1 is made the slower.

torchrun --nproc-per-node 2 finetune.py ddp|fsdp2 PROBLEMS.jsonl RESULT.pt
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import transformers

from tests.trainers.test_fsdp import as_if_on_gpus

NAME = "distilbert/distilgpt2"
way, problems, result = sys.argv[1:]
on_cpu = not torch.cuda.is_available()

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
lines = map(json.loads, Path(problems).read_text().splitlines()[:200])
rows = [tokenizer(line["question"], truncation=True, max_length=32) for line in lines]
no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, **no_dropout)
start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def slow_down(_, inputs):
    time.sleep(0.5 * len(inputs[0]) * int(os.environ["RANK"]))


model.transformer.wte.register_forward_pre_hook(slow_down)
sharding = {}
if way == "fsdp2":
    sharding = {"fsdp": True, "fsdp_config": {"version": 2}}
    if on_cpu:
        as_if_on_gpus()
arguments = transformers.TrainingArguments(
    "output",
    per_device_train_batch_size=4,
    max_steps=10,
    optim="sgd",
    learning_rate=0.01,
    save_strategy="no",
    use_cpu=on_cpu,
    disable_tqdm=True,
    **sharding,
)
collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
trainer = transformers.Trainer(model, arguments, data_collator=collate, train_dataset=rows)
trainer.train()
whole = [p.full_tensor() if way == "fsdp2" else p for p in trainer.model.parameters()]
if os.environ["RANK"] == "1":
    update = torch.nn.utils.parameters_to_vector(whole).detach().cpu() - start
    torch.save(update, result)
