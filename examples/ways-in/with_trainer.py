"""A Hugging Face Trainer, with no line of Paceline's. A tiny Llama learns Python's own reference.

torchrun --nproc-per-node 2 -m paceline examples/ways-in/with_trainer.py
"""

from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
lines = [line.encode()[:64] for text in topics.values() for line in text.splitlines() if line]


def collate(samples):
    rows = [torch.tensor(list(sample)) for sample in samples]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


config = LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
)
arguments = TrainingArguments(
    "output",
    per_device_train_batch_size=8,
    gradient_accumulation_steps=2,
    learning_rate=0.003,
    max_steps=30,
    logging_steps=10,
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(LlamaForCausalLM(config), arguments, data_collator=collate, train_dataset=lines)
trainer.train()
