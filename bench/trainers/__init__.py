"""Each way in, against the same script on its library's stock DDP."""

WAYS = "huggingface", "lightning", "accelerate", "ddp"
UNEVEN_CORES = 0.8, 0.4, 0.2
EVEN_CORES = 0.45
"""Two such ranks fit on one processor."""
