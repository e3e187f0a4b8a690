"""Hands a named tuple of arrays to kernels as one pointer.

Numba passes a tuple by value: it works out the type of each array on every call from Python,
and copies a hundred words on every call between kernels. A `Reference` has the tuple's fields,
in Python and in kernels alike, and costs neither.
"""

# mypy: disable-error-code="import-untyped, no-untyped-call, override"

import functools
from collections.abc import Iterator
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate

T = TypeVar("T", bound=tuple[Any, ...])

_WORD = ir.IntType(64)


class _ReferenceType(types.Type):
    """Points to a table of words: for each array in turn, its address and then its shape."""

    def __init__(self, title: str, fields: tuple[tuple[str, Any], ...]) -> None:
        self.fields = dict(fields)
        self._key = title, fields
        super().__init__(f"Reference({title})")

    @property
    def key(self) -> object:
        return self._key

    @property
    def mangling_args(self) -> tuple[str, tuple[Any, ...]]:
        return self._key[0], tuple(self.fields.values())


@extending.register_model(_ReferenceType)
class _Model(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _ReferenceType) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


@extending.infer_getattr
class _Fields(AttributeTemplate):
    key = _ReferenceType

    def generic_resolve(self, kind: _ReferenceType, name: str) -> Any:
        return kind.fields.get(name)


def _field(context: Any, builder: Any, kind: _ReferenceType, table: Any, name: str) -> Any:
    def word(index: int) -> Any:
        value = builder.load(builder.gep(table, [_WORD(index)]))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    earlier = list(kind.fields.values())[: list(kind.fields).index(name)]
    start, array_type = sum(1 + each.ndim for each in earlier), kind.fields[name]
    shape = [word(start + 1 + axis) for axis in range(array_type.ndim)]
    item_bytes = context.get_abi_sizeof(context.get_data_type(array_type.dtype))
    strides = [_WORD(item_bytes)]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(array_type)(context, builder)
    data = builder.inttoptr(word(start), array.data.type)
    context.populate_array(
        array, data=data, shape=shape, strides=strides, itemsize=item_bytes, meminfo=None
    )
    return array._getvalue()


def _unbox(kind: _ReferenceType, reference: Any, boxer: Any) -> Any:
    address = boxer.pyapi.object_getattr_string(reference, "_address")
    table = boxer.builder.bitcast(boxer.pyapi.long_as_voidptr(address), _WORD.as_pointer())
    boxer.pyapi.decref(address)
    return extending.NativeValue(table, is_error=cgutils.false_bit)


extending.lower_getattr_generic(_ReferenceType)(_field)
extending.unbox(_ReferenceType)(_unbox)


@functools.cache
def _type_of(title: str, fields: tuple[tuple[str, np.dtype[Any], int], ...]) -> _ReferenceType:
    arrays = [(name, types.Array(numba.from_dtype(kind), ndim, "C")) for name, kind, ndim in fields]
    return _ReferenceType(title, tuple(arrays))


class Reference:
    """It cannot be changed, since kernels would still see the arrays that it was made with."""

    def __init__(self, arrays: Any) -> None:
        fields = arrays._asdict()
        if not all(array.flags.c_contiguous for array in arrays):
            raise ValueError(f"every array of a {type(arrays).__name__} must be contiguous")
        table = np.array([n for a in arrays for n in (a.ctypes.data, *a.shape)], np.uint64)
        layout = tuple((name, array.dtype, array.ndim) for name, array in fields.items())
        hidden = {
            "_arrays": arrays,
            "_table": table,
            "_address": table.ctypes.data,
            "_numba_type_": _type_of(type(arrays).__name__, layout),
        }
        for name, value in (fields | hidden).items():
            object.__setattr__(self, name, value)

    _arrays: Any

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"cannot set {name}; write into the array, or use _replace")

    def __iter__(self) -> Iterator[Any]:
        yield from self._arrays

    def __reduce__(self) -> tuple[Any, ...]:
        return Reference, (self._arrays,)

    def _replace(self, **arrays: Any) -> "Reference":
        return Reference(self._arrays._replace(**arrays))


def by_reference(arrays: T) -> T:
    """A stand-in for a named tuple of arrays, which shares their memory."""
    return arrays if isinstance(arrays, Reference) else cast(T, Reference(arrays))


class Follower:
    """The reference to a tuple that its owner replaces now and then."""

    def __init__(self) -> None:
        self._arrays: Any = None
        self._reference: Any = None

    def __call__(self, arrays: T) -> T:
        if arrays is not self._arrays:
            self._arrays, self._reference = arrays, by_reference(arrays)
        return cast(T, self._reference)
