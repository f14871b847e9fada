from pathlib import Path

import torch


def read_windows(file: str, length: int = 32) -> list[dict[str, torch.Tensor]]:
    """Every run of `length` bytes in the file."""
    windows = torch.tensor(list(Path(file).read_bytes())).unfold(0, length, 1)
    return [{"input_ids": window, "labels": window} for window in windows]
