from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence


def read_windows(file: str, longest: int = 64) -> list[dict[str, torch.Tensor]]:
    """The bytes from each place in the file to the end of its line, padded to one width."""
    lines = Path(file).read_bytes().splitlines()
    runs = [line[start:][:longest] for line in lines for start in range(len(line) - 1)]
    windows = pad_sequence([torch.tensor(list(run)) for run in runs], batch_first=True)
    return [
        {"input_ids": ids, "attention_mask": ids.sign(), "labels": ids.where(ids > 0, -100)}
        for ids in windows
    ]
