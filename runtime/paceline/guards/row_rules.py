"""Which of torch's operators keep a batch's samples apart, and where they put them.

The lists are of what is known to be safe. Any other operator counts as mixing the samples.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Rows:
    """A tensor of which each slice along `dim` comes from one sample."""

    dim: int
    samples: NDArray[np.int64]

    def is_same(self, other: object) -> bool:
        if not isinstance(other, Rows):
            return False
        return self.dim == other.dim and np.array_equal(self.samples, other.samples)


@dataclass(frozen=True)
class Total:
    """A single number that adds up a term for each sample."""


@dataclass(frozen=True)
class Mixed:
    """A tensor that may depend on the batch in any way."""

    cause: str


Origin = Rows | Total | Mixed
"""How a tensor depends on the batch."""


class Operand(NamedTuple):
    name: str
    tensor: Tensor
    origin: Origin


class Call(NamedTuple):
    """One call of an operator."""

    name: str
    pointwise: bool
    arguments: Mapping[str, Any]
    operands: Sequence[Operand]
    """The arguments that depend on the batch."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LINEAR = _names("add sub rsub neg mul sum mean clone copy _to_copy")
_LOSSES = _names(
    """mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
    binary_cross_entropy_with_logits nll_loss_forward nll_loss2d_forward"""
)
_ELEMENTWISE = _names(
    """_to_copy copy native_dropout bernoulli masked_fill floor_divide hardswish _prelu_kernel
    log_sigmoid_forward repeat"""
)
_ALONG_DIMS = _names(
    """sum mean prod std var var_mean std_mean max min amax amin argmax argmin any all logsumexp
    linalg_vector_norm _softmax _safe_softmax _log_softmax cumsum cumprod sort topk gather scatter
    scatter_add flip roll glu cat stack"""
)
_BATCH_FIRST = (
    *_names("nll_loss convolution native_group_norm upsample_ reflection_pad replication_pad"),
    *_names("max_pool avg_pool adaptive_max_pool _adaptive_avg_pool pixel_ im2col grid_sampler_"),
    *_names("_scaled_dot_product_ bmm baddbmm"),
)
_WEIGHTS = _names("weight bias weight0 weight1 weight2 weight3")
_MEAN, _SUM = 1, 2  # torch's numbers for a loss's `reduction`.


def origin_of(call: Call, output: Tensor, batch: int) -> Origin:
    """Of one output of a call on a batch of so many samples."""
    origins = [operand.origin for operand in call.operands]
    if mixed := next((origin for origin in origins if isinstance(origin, Mixed)), None):
        return mixed
    found: Origin | None = None
    rows = [origin for origin in origins if isinstance(origin, Rows)]
    if not rows:
        found = Total() if output.numel() == 1 and _is_linear(call) else None
    elif len(rows) == len(origins) and not _WEIGHTS & {o.name for o in call.operands}:
        found = _total(call, rows, batch) if output.numel() == 1 else _rows(call, rows, output)
    return found or Mixed(f"it goes through {call.name}, which may combine samples")


def _is_linear(call: Call) -> bool:
    """A count may divide a total. Whether it follows the samples shows in the loss's terms."""
    if call.name == "div":
        return not any(each.name == "other" and each.tensor.requires_grad for each in call.operands)
    return call.name in _LINEAR and not (call.name == "mul" and len(call.operands) > 1)


def _total(call: Call, rows: list[Rows], batch: int) -> Total | None:
    reduces = call.name in _LOSSES and call.arguments["reduction"] in (_MEAN, _SUM)
    if not (reduces or call.name in ("sum", "mean")):
        return None
    # A loss's operands are broadcast together, except that classes have one dimension less.
    shifts = [0 if "nll" in call.name else operand.tensor.ndim for operand in call.operands]
    placed = _agreed([Rows(r.dim - n, r.samples) for r, n in zip(rows, shifts, strict=True)])
    counts = np.bincount(placed.samples, minlength=batch) if placed else np.array([0, 1])
    return Total() if counts.min() == counts.max() else None


def _rows(call: Call, rows: list[Rows], output: Tensor) -> Rows | None:
    found: Rows | None
    if call.name == "cat" and all(r.dim == call.arguments["dim"] % output.ndim for r in rows):
        found = Rows(rows[0].dim, np.concatenate([each.samples for each in rows]))
    elif call.name == "index":
        found = _agreed([*_indexed(call, output)])
    else:
        placed = zip(call.operands, rows, strict=True)
        found = _agreed([_moved(call, operand, each, output) for operand, each in placed])
    fits = found and 0 <= found.dim < output.ndim and output.size(found.dim) == len(found.samples)
    return found if fits else None


def _agreed(found: Sequence[Rows | None]) -> Rows | None:
    first = found[0] if found else None
    return first if first and all(map(first.is_same, found)) else None


def _moved(call: Call, operand: Operand, rows: Rows, output: Tensor) -> Rows | None:
    """Where one operand's samples are in the output."""
    name, arguments, dim, ndim = call.name, call.arguments, rows.dim, operand.tensor.ndim
    safe, after = False, ndim - 1 - dim
    if name.startswith(_BATCH_FIRST):
        safe = dim == 0
    elif call.pointwise or name in _ELEMENTWISE | _LOSSES:
        safe, dim = True, output.ndim - 1 - after
    elif name in _ALONG_DIMS:
        given = arguments.get("dim", arguments.get("dims"))
        given = [given] if isinstance(given, int) else given or range(ndim)
        along = [each % max(ndim, output.ndim) for each in given]
        if name == "stack":
            return Rows(dim + (along[0] <= dim), rows.samples)
        safe = dim not in along
        dim -= sum(each < dim for each in along) if output.ndim < ndim else 0
    elif name in ("mm", "addmm", "mv"):
        safe = operand.name != "vec" and dim == (operand.name == "mat2")
    elif name in ("native_layer_norm", "_fused_rms_norm"):
        safe = after >= len(arguments["normalized_shape"])
    elif name == "constant_pad_nd":
        safe = not any(arguments["pad"][2 * after : 2 * after + 2])
    elif name == "index_put":  # As in `labels[labels == pad] = -100`.
        mask, *others = arguments["indices"]
        masks = mask is not None and mask.dtype is torch.bool and not others
        safe = masks and arguments["values"].numel() == 1
    elif name in ("tril", "triu"):
        safe = after >= 2
    elif name in ("mkldnn_rnn_layer", "_cudnn_rnn"):
        first = operand.name == "input" and name == "_cudnn_rnn" and arguments["batch_first"]
        safe, dim = (dim == 0, 0) if first else (after == 1, output.ndim - 2)
    elif name.endswith("batch_norm"):
        safe = not arguments["training"]
    else:
        safe = name == "embedding"
    return Rows(dim, rows.samples) if safe else None


def _indexed(call: Call, output: Tensor) -> Iterator[Rows | None]:
    """Where each operand's samples are in `self[indices]`."""
    source, indices = call.arguments["self"], call.arguments["indices"]
    used = [dim for dim, index in enumerate(indices) if index is not None]
    if used[-1] - used[0] >= len(used) or any(indices[dim].dtype is torch.bool for dim in used):
        yield None
        return
    end = output.ndim - (source.ndim - 1 - used[-1])
    for name, tensor, rows in call.operands:
        assert isinstance(rows, Rows)
        if name == "indices":
            yield Rows(end - tensor.ndim + rows.dim, rows.samples)
        elif rows.dim not in used:
            yield Rows(rows.dim + (output.ndim - source.ndim) * (rows.dim > used[0]), rows.samples)
        elif (index := indices[rows.dim]).numel() in index.shape and not any(
            operand.tensor is index for operand in call.operands
        ):
            dim = end - index.ndim + index.shape.index(index.numel())
            yield Rows(dim, rows.samples[index.flatten().tolist()])
        else:
            yield None
