"""Sharded models and optimisers, against stock FSDP2, DDP and ZeroRedundancyOptimizer."""

LAYER_BYTES = 4 << 20
"""Of the plain stack of layers in the cases about memory."""
