"""Shares by speed against DDP, on three ranks under CPU quotas."""

UNEVEN_CORES = (0.8, 0.4, 0.2)
EVEN_CORES = 0.45
"""Two such ranks fit on one processor."""
LINK = 1e9
