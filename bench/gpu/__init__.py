"""Paceline against stock DDP and the stock Hugging Face Trainer, on the GPUs of this machine."""
