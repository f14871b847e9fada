"""From the arguments of a lookup to its keys."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from paceline.embedding.keys import Ints, Mask, of_fields


@dataclass(frozen=True)
class Lookup:
    keys: Ints
    """In a row, without the padding."""
    real: Mask | None
    """Which of the ids are not padding. None if the table has none."""
    shape: tuple[int, ...]


def single(input: Tensor, fields: int | None, padding: int | None) -> Lookup:
    ids = _integers("ids", input)
    if not fields:
        return _lookup(ids, ids, padding)
    if ids.shape[-1:] != (fields,):
        raise ValueError(
            f"the table has {fields} fields, so the last dimension of its ids must be {fields}, "
            f"but their shape is {ids.shape}"
        )
    return _lookup(ids, of_fields(ids, np.arange(fields)), padding)


def bags(input: Tensor, starts: Ints | None, fields: int | None, padding: int | None) -> Lookup:
    """`starts` is needed only with `fields`."""
    ids = _integers("ids", input).reshape(-1)
    if not fields or starts is None:
        return _lookup(ids, ids, padding)
    if len(starts) % fields or (input.ndim == 3 and input.shape[1] != fields):
        raise ValueError(
            f"the table has {fields} fields, so each sample needs {fields} bags, but there are "
            f"{len(starts)} bags in ids of shape {tuple(input.shape)}"
        )
    field = np.repeat(np.arange(len(starts)) % fields, np.diff(starts, append=len(ids)))
    return _lookup(ids, of_fields(ids, field), padding)


def bag_starts(input: Tensor, offsets: Tensor | None, with_last: bool) -> Ints:
    """Where each bag starts in the flattened ids."""
    shape = _tensor("ids", input).shape
    if offsets is None and len(shape) in (2, 3):
        return np.arange(shape[:-1].numel()) * shape[-1]
    if offsets is None or len(shape) != 1:
        raise ValueError(
            "bags are a row of ids with offsets, or ids of two or three dimensions without; "
            f"these have shape {tuple(shape)} and {'no ' if offsets is None else ''}offsets"
        )
    starts = _integers("offsets", offsets)
    if starts.ndim == 1:
        edges = starts if with_last else np.append(starts, shape[0])
        if len(edges) and (edges[0], edges[-1]) == (0, shape[0]) and (np.diff(edges) >= 0).all():
            return edges[:-1]
    end = "to" if with_last else "to at most"
    raise ValueError(f"offsets must be a row that rises from 0 {end} {shape[0]}, not {starts}")


def _lookup(ids: Ints, keys: Ints, padding: int | None) -> Lookup:
    if padding is None:
        return Lookup(keys.reshape(-1), None, ids.shape)
    real = ids.reshape(-1) != padding
    return Lookup(keys.reshape(-1)[real], real, ids.shape)


def _integers(name: str, tensor: Tensor) -> Ints:
    dtype = _tensor(name, tensor).dtype
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        raise TypeError(f"{name} must be integers, not {dtype}")
    return tensor.cpu().numpy().astype(np.int64, order="C", copy=False)


def _tensor(name: str, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}")
    return tensor
