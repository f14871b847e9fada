"""A tensor whose values only one rank holds, and that every rank uses as if it had them.

All ranks make the same calls on it. An operator runs on the owner, and elsewhere only shapes are
followed. Where no one rank can run it, as when norms are stacked or a number is asked for, all
ranks read the values first. So any optimiser, clipping or initialiser gives one process's result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, Self

import torch
from torch import Tensor
from torch.optim.optimizer import _foreach_supported_types as optimisers_take
from torch.utils._foreach_utils import _foreach_supported_types as clipping_takes

from paceline.common.nested import tensors_in

_META = torch.device("meta")
_UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default


class Keeper(Protocol):
    rank: int
    anchor: Tensor
    """The leaf of autograd's graph behind all gathered parameters."""

    def enrol(self, parameter: "Owned") -> None:
        """Called for each new parameter, in the same order on all ranks."""

    def read(self, tensors: Sequence["Owned"]) -> list[Tensor]:
        """Collective. Their values, on every rank."""

    def share_flag(self, flag: Tensor) -> None:
        """Collective. Set it wherever any rank has."""


class Owned(Tensor):
    own: Tensor
    """The values, or on any other rank than the owner a tensor on the meta device."""
    owner: int
    keeper: Keeper

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, own: Tensor, owner: int, keeper: Keeper, device: torch.device) -> Self:
        made = Tensor._make_wrapper_subclass(
            cls, own.shape, own.stride(), own.storage_offset(), dtype=own.dtype, device=device
        )
        vars(made).update(own=own, owner=owner, keeper=keeper)
        return made

    def __init__(self, *_: object) -> None:
        pass

    @property
    def is_here(self) -> bool:
        return self.owner == self.keeper.rank

    def beside(self, own: Tensor, device: torch.device | None = None) -> "Owned":
        """Another tensor of this one's owner."""
        return Owned(own, self.owner, self.keeper, device or self.device)

    def full_tensor(self) -> Tensor:
        """Collective. The values, on every rank."""
        return self.keeper.read([self])[0]

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.full_tensor().numpy(force=force)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """`Module.to` comes here."""
        if not (isinstance(value, Owned) and value.owner == self.owner):
            value = torch.empty_like(self, dtype=value.dtype, device=value.device).copy_(value)
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.own = value.own  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Owned":
        copy = self.beside(self.own.clone())
        vars(copy).update(vars(self) | vars(copy))
        copy.requires_grad_(self.requires_grad)
        if isinstance(copy, torch.nn.Parameter):
            self.keeper.enrol(copy)
        return copy

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            f"only rank {self.owner} has this tensor's values, so it cannot be saved as it is. "
            "Use paceline.checkpoint, or call its full_tensor() on every rank."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Owned(shape={[*self.shape]}, dtype={self.dtype}, owner={self.owner})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return (_for_each if _traits(func).is_for_each else _call)(func, args, kwargs or {})


@torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
def refuse_gradient(gradient: Tensor | None) -> None:
    """A hook for an owned parameter. Its true gradients do not come by way of autograd."""
    if gradient is not None:
        raise RuntimeError(
            f"a sharded parameter of shape {[*gradient.shape]} got a gradient that no other rank "
            "would hear of. Use parameters only inside the call of a module that holds them, and "
            "take gradients only with backward(). For a penalty on the weights, use weight_decay."
        )


# Or a GPU would get a kernel for each parameter.
optimisers_take.append(Owned)
clipping_takes.append(Owned)  # type: ignore[arg-type]


class _Traits(NamedTuple):
    written: tuple[tuple[int, str], ...]
    """The place and the name of each argument that it changes."""
    is_for_each: bool
    needs_values: bool
    """Whether it joins tensors, or gives what shapes alone do not decide."""
    is_random: bool


@functools.cache
def _traits(func: Any) -> _Traits:
    schema, tags = func._schema, set(func.tags)
    if torch.Tag.inplace_view in tags:
        raise TypeError(f"{func} would change the shape of a sharded tensor. Do that beforehand.")
    return _Traits(
        tuple((n, each.name) for n, each in enumerate(schema.arguments) if each.is_write),
        schema.name.startswith(("aten::_foreach_", "aten::_fused_")) or func is _UNSCALE,
        bool(tags & {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output})
        or any("Tensor" not in str(each.type) for each in schema.returns)
        or str(schema.arguments[0].type) == "List[Tensor]",
        torch.Tag.nondeterministic_seeded in tags,
    )


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    traits, operands = _traits(func), [*tensors_in((args, kwargs))]
    changed = [args[n] if n < len(args) else kwargs.get(name) for n, name in traits.written]
    written, owned = [*tensors_in(changed)], [t for t in operands if isinstance(t, Owned)]
    home = _home(written) if written else None if traits.needs_values else _home_of_new(operands)
    foreign = [t for t in owned if home is None or t.owner != home.owner]
    values = foreign[0].keeper.read(foreign) if foreign else []
    read = dict(zip(map(id, foreign), values, strict=True))
    args, kwargs = _mapped(lambda t: read.get(id(t), _own(t)), (args, kwargs))
    if home is None or home.is_here:
        result = func(*args, **kwargs)
    elif traits.is_random:  # Or ranks that are seeded alike would give their tensors equal values.
        stand_ins = _mapped(lambda t: torch.zeros_like(t, device=home.device), args)
        result = _mapped(lambda t: t.to(_META), func(*stand_ins, **kwargs))
    else:
        result = None if written else _shapes_only(func, args, kwargs)
    if written:
        for tensor in written if home is None else ():
            if isinstance(tensor, Owned) and tensor.is_here:
                tensor.own.copy_(read[id(tensor)])
        returns = len(func._schema.returns)
        return None if not returns else changed[0] if returns == 1 else tuple(changed)
    if home is None or kwargs.get("device") == _META:
        return result
    return _mapped(lambda own: home.beside(own, kwargs.get("device")), result)


def _home(tensors: Sequence[Tensor]) -> Owned | None:
    """The first, if all have one owner."""
    first = tensors[0]
    if not isinstance(first, Owned):
        return None
    return first if all(isinstance(t, Owned) and t.owner == first.owner for t in tensors) else None


def _home_of_new(operands: Sequence[Tensor]) -> Owned | None:
    """A plain tensor may differ between the ranks, so only a plain factor goes to the owner."""
    has_many = any(tensor.ndim for tensor in operands)
    return _home([t for t in operands if isinstance(t, Owned) or t.ndim or not has_many])


def _for_each(func: Any, args: Any, kwargs: Any) -> Any:
    """The operator takes lists, and treats each place in them apart."""
    count = len(args[0])
    lists = [n for n, arg in enumerate(args) if isinstance(arg, list | tuple) and len(arg) == count]
    written = {n for n, _ in _traits(func).written}

    def part(places: Sequence[int]) -> list[Any]:
        return [[arg[p] for p in places] if n in lists else arg for n, arg in enumerate(args)]

    def home(place: int) -> Owned | None:
        row = [(n, args[n][place]) for n in lists if isinstance(args[n][place], Tensor)]
        return _home([t for n, t in row if not n or n in written or t.ndim or isinstance(t, Owned)])

    homes = [each for each in map(home, range(count)) if each is not None]
    others = [kwargs, *(arg for n, arg in enumerate(args) if n not in lists)]
    if len(homes) < count or any(isinstance(t, Owned) for t in tensors_in(others)):
        if count == 1:
            return _call(func, args, kwargs)
        apart = [func(*part([place]), **kwargs) for place in range(count)]
        return None if written else [result for (result,) in apart]
    results: dict[int, Tensor] = {}
    for is_here in (True,) if written else (True, False):
        if places := [place for place in range(count) if homes[place].is_here == is_here]:
            own = _mapped(_own, part(places))
            found = func(*own, **kwargs) if is_here else _shapes_only(func, own, kwargs)
            results.update(zip(places, found or (), strict=False))
    if func is _UNSCALE:
        homes[0].keeper.share_flag(args[1])
    return None if written else [each.beside(results[n]) for n, each in enumerate(homes)]


class _Shape(NamedTuple):
    size: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, value: Tensor | float) -> "_Shape | float":
        """No shape depends on a float, such as the learning rate."""
        return cls(value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else 0.5

    def tensor(self) -> Tensor:
        return torch.empty_strided(self.size, self.stride, dtype=self.dtype, device=_META)


def _shapes_only(func: Any, args: Any, kwargs: Any) -> Any:
    if func.is_view:
        return func(*args, **kwargs)
    options = (kwargs | {"device": _META} if "device" in kwargs else kwargs).items()
    given = _mapped(_Shape.of, (args, [*options]), Tensor | float, tuple)
    return _mapped(_Shape.tensor, _shapes_of_result(func, given), _Shape)


@functools.lru_cache(maxsize=4096)
def _shapes_of_result(func: Any, given: Any) -> Any:
    """On the meta device many operators run in Python, and take longer than the real ones."""
    args, options = _mapped(_Shape.tensor, given, _Shape)
    return _mapped(_Shape.of, func(*args, **dict(options)))


def _own(tensor: Tensor) -> Tensor:
    return tensor.own if isinstance(tensor, Owned) else tensor


def _mapped(change: Callable[[Any], Any], value: Any, kind: Any = Tensor, into: Any = None) -> Any:
    """Several times as fast as torch's trees, which an update would feel."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return (into or type(value))([_mapped(change, item, kind, into) for item in value])
    if type(value) is dict:
        return {name: _mapped(change, item, kind, into) for name, item in value.items()}
    return value
