"""Huge embedding tables against TorchRec, DDP and a parameter server."""
