"""A training step with Paceline against one with stock DDP, on the GPUs of this machine."""
