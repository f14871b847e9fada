"""Plans and tensors for the property tests."""

from dataclasses import dataclass
from itertools import groupby

import torch
from hypothesis import strategies as st

from paceline.collectives.plan import Plan

DTYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)
LAYOUTS = ("contiguous", "offset", "strided", "transposed")


@st.composite
def plans(draw, algorithm, size, nbytes):
    """Any plan that `size` ranks can follow, with at most about nine segments."""
    order = tuple(draw(st.permutations(range(size))))
    groups = ()
    if algorithm == "node-local":
        home = draw(st.lists(st.integers(0, 2), min_size=size, max_size=size)).__getitem__
        groups = tuple(tuple(ranks) for _, ranks in groupby(sorted(order, key=home), home))
    owners = len(groups) or size
    shares = st.lists(st.sampled_from([0, 1, 3, 100]), min_size=owners, max_size=owners).filter(any)
    whole = algorithm in ("library", "nonblocking")
    segment = 0 if whole else draw(st.sampled_from([0, nbytes // 2 + 1, nbytes // 9 + 1]))
    plan = Plan(algorithm, segment, draw(st.integers(1, 4)), order, tuple(draw(shares)), groups)
    plan.check(size)
    return plan


@dataclass(frozen=True)
class Data:
    shape: tuple[int, int]
    dtype: torch.dtype
    layout: str
    seed: int = 0
    exact: bool = True
    """Whether floats are small whole numbers, whose sum is the same in any order."""

    @property
    def nbytes(self):
        return self.shape[0] * self.shape[1] * self.dtype.itemsize

    def of(self, rank):
        generator = torch.Generator().manual_seed(self.seed * 16 + rank)
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            limits = torch.iinfo(self.dtype)  # so sums overflow, and must wrap
            return torch.randint(
                limits.min, limits.max, self.shape, generator=generator, dtype=self.dtype
            )
        values = torch.randn(self.shape, generator=generator, dtype=self.dtype)
        return (3 * values).round() if self.exact and not self.dtype.is_complex else values

    def laid_out(self, rank, device):
        """The rank's tensor as a view, and the zeroed storage around it."""
        rows, columns = self.shape
        storage = torch.zeros(2 * rows * columns + 1, dtype=self.dtype, device=device)
        strides, offset = {
            "contiguous": ((columns, 1), 0),
            "offset": ((columns, 1), 1),
            "strided": ((2 * columns, 2), 0),
            "transposed": ((1, rows), 0),
        }[self.layout]
        return storage.as_strided(self.shape, strides, offset).copy_(self.of(rank)), storage


def tensors(size):
    rows = st.sampled_from([0, 1, 2, 3, size, 13, 3 * size, 1031])
    return st.builds(
        Data,
        st.tuples(rows, st.sampled_from([1, 3, 67])),
        st.sampled_from(DTYPES),
        st.sampled_from(LAYOUTS),
        st.integers(0, 99),
        st.booleans(),
    )
