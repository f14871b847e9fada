"""Sparse gradients, which only Gloo can add, and which therefore go by way of the hosts."""

import torch
from torch import Tensor, nn

from paceline.job.peers import Peers


def parameters_of(model: nn.Module) -> set[Tensor]:
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {parameter for table in tables if table.sparse for parameter in table.parameters()}


def add_up(parameter: Tensor, weight: float, peers: Peers) -> None:
    """Collective. Replace `grad` with the weighted sum of all ranks'."""
    if parameter.grad is None or not weight:
        rows = torch.empty((1, 0), dtype=torch.int64, device="cpu")
        values = parameter.new_empty((0, *parameter.shape[1:]), device="cpu")
        own = torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=False)
    else:
        own = parameter.grad.detach().cpu() * weight
    parameter.grad = peers.sum(own).to(parameter.device)
