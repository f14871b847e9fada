"""Fine-tune a Hugging Face causal language model on the paragraphs of a text file.

Paragraphs differ in length and the loss is a mean over tokens, so each rank's gradient is weighted
by its tokens. The result is then that of one process, whatever the shares.
"""

import argparse
import math
import re
from pathlib import Path

import torch
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import paceline

IGNORED = -100


def options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="default: Python's own language reference")
    parser.add_argument("--output", type=Path, help="where to save the tuned model")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=16, help="of all ranks together")
    parser.add_argument("--max-tokens", type=int, default=128, help="longer paragraphs are cut up")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    return parser.parse_args()


def paragraphs(path):
    if path is None:
        from pydoc_data.topics import topics

        text = "\n\n".join(topics.values())
    else:
        try:
            text = path.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise SystemExit(f"cannot read {path}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = error.object[: error.start].count(b"\n") + 1
            raise SystemExit(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.") from None
    blocks = re.split(r"\n\s*\n", "\n".join(text.splitlines()))
    return [" ".join(block.split()) for block in blocks if block.strip()]


def samples(texts, tokenizer, limit):
    pieces = []
    for tokens in tokenizer(texts, verbose=False)["input_ids"] if texts else []:
        tokens = [*tokens, tokenizer.eos_token_id]
        pieces += [tokens[start : start + limit] for start in range(0, len(tokens) - 1, limit)]
    if len(pieces) < 10:
        raise SystemExit(f"the text gives {len(pieces)} samples, and at least 10 are needed")
    return pieces


def collate(pieces):
    labels = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(piece) for piece in pieces], batch_first=True, padding_value=IGNORED
    )
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels != IGNORED, "labels": labels}


def targets(batch):
    """What the model's loss divides by: every token but each sample's first is predicted."""
    return (batch["labels"][:, 1:] != IGNORED).sum()


def loss_of(model, batch):
    return model(**{name: value.to(model.device) for name, value in batch.items()}).loss


@torch.no_grad()
def perplexity(model, loader):
    model.eval()
    totals = torch.zeros(2, dtype=torch.float64, device=model.device)
    for batch in loader:
        count = targets(batch).item()
        totals[0] += loss_of(model, batch) * count
        totals[1] += count
    paceline.all_reduce(totals)
    return math.exp(totals[0] / totals[1])


def main():
    args = options()
    world = paceline.init()
    say = print if world.rank == 0 else lambda *_, **__: None
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model).to(world.device)
    data = samples(paragraphs(args.text), tokenizer, args.max_tokens)
    train_set, test_set = random_split(data, [0.9, 0.1])

    loader = DataLoader(train_set, args.batch_size, shuffle=True, collate_fn=collate)
    model, loader = paceline.prepare(model, loader, weight=targets)
    test_loader = paceline.split(DataLoader(test_set, args.batch_size, collate_fn=collate))

    steps = args.epochs * len(loader)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    paceline.checkpoint(loader, {"optimizer": optimizer, "schedule": schedule})

    say(f"perplexity at step {loader.step}: {perplexity(model, test_loader):.4f}", flush=True)
    for _ in loader.epochs(args.epochs):
        model.train()
        for batch in loader:
            loss = loss_of(model, batch)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            paceline.report(loss=loss)
            if loader.step % 10 == 0:
                say(f"step {loader.step}/{steps}  shares {loader.shares}", flush=True)
        say(f"perplexity at step {loader.step}: {perplexity(model, test_loader):.4f}", flush=True)

    if args.output and world.rank == 0:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
