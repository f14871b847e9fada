"""Embedding tables that fit on no device, after ScaleFreeCTR (Guo et al., SIGIR 2021).

Each row has one owner among the ranks, which keeps it in host memory or on disk, caches it on its
device and updates it there. Training gives what one process would with a plain sparse embedding.
"""

from paceline.embedding.modules import Embedding, EmbeddingBag
from paceline.embedding.optimisers import SGD, Adagrad, SparseAdam

__all__ = ["SGD", "Adagrad", "Embedding", "EmbeddingBag", "SparseAdam"]
