"""Fine-tune a Hugging Face model that no rank could hold alone, whole or with LoRA.

torchrun --nproc-per-node 2 examples/sharded/train.py --lora --checkpoints saves
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer

import paceline

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--lora", action="store_true", help="train adapters only; it needs peft")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--checkpoints", help="a folder that all ranks share")
args = parser.parse_args()

world = paceline.init()
torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(args.model)
layers = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
if args.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
# Until here the weights lie in their files. Each rank takes as much as its memory holds.
model = paceline.shard_model(model, layers)

# Python's own language reference, in rows of 32 tokens.
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(
    tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids
)
rows = tokens[: len(tokens) // 32 * 32].view(-1, 32)
loader = DataLoader(rows, batch_size=4, sampler=DistributedSampler(rows))
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer = torch.optim.AdamW(trained, lr=2e-3 if args.lora else 5e-5)

model, loader = paceline.prepare(model, loader)
paceline.checkpoint(loader, {"optimizer": optimizer}, directory=args.checkpoints, save_frozen=False)

model.train()
for batch in loader.steps(args.steps):
    ids = batch.to(world.device)
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    paceline.report(loss=loss)
    if world.rank == 0 and loader.step % 5 == 0:
        print(f"step {loader.step}: loss {loss.item():.3f}, shares {loader.shares}", flush=True)
