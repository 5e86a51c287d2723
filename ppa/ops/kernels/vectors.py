"""SIMD vectors and raw memory access for numba kernels. LLVM fits them to the CPU's registers.

Addresses are integers. The kind of a vector's lanes, and their number, must be constants.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

U8, U16, U32, F16, F32 = "u8", "u16", "u32", "f16", "f32"

_BYTE, _INT = ir.IntType(8), ir.IntType(32)
_LANES = {U8: _BYTE, U16: ir.IntType(16), U32: _INT, F16: ir.HalfType(), F32: ir.FloatType()}
_ADDRESS = types.int64


class _Vector(types.Type):  # type: ignore[misc]
    """The numba type of a SIMD vector: a number of lanes of one kind."""

    def __init__(self, kind: str, lanes: int) -> None:
        self.kind, self.lanes = kind, lanes
        super().__init__(f"{kind}x{lanes}")

    @property
    def llvm(self) -> Any:
        return ir.VectorType(_LANES[self.kind], self.lanes)


@extending.register_model(_Vector)
class _VectorModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    """Tells numba to represent a `_Vector` as an LLVM vector."""

    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def _intrinsic(define: Callable[..., Any]) -> Any:
    """Declares an intrinsic by a function from its arguments' types to signature and emitter."""
    return extending.intrinsic(prefer_literal=True)(define)


def _emitting(emit: Callable[..., Any]) -> Any:
    return lambda _context, builder, _signature, args: emit(builder, *args)


def _load(builder: Any, address: Any, vector: Any, offset: int = 0) -> Any:
    at = builder.add(address, address.type(offset))
    return builder.load(builder.inttoptr(at, vector.as_pointer()), align=1)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _shuffle(builder: Any, first: Any, second: Any, picks: Sequence[int]) -> Any:
    order = ir.Constant(ir.VectorType(_INT, len(picks)), list(picks))
    return builder.shuffle_vector(first, second, order)


@_intrinsic
def address_of(_: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.ptrtoint(data, ir.IntType(64))

    return _ADDRESS(array), emit


@_intrinsic
def splat(_: Any, value: Any, kind: Any, lanes: Any) -> Any:
    """A vector with `value` in every lane."""
    vector = _Vector(kind.literal_value, lanes.literal_value)
    scalar = {U16: types.uint16, F32: types.float32}[vector.kind]

    def emit(builder: Any, value: Any, *_: Any) -> Any:
        one = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INT(0))
        return _shuffle(builder, one, one, [0] * vector.lanes)

    return vector(scalar, kind, lanes), _emitting(emit)


@_intrinsic
def load(_: Any, address: Any, kind: Any, lanes: Any) -> Any:
    vector = _Vector(kind.literal_value, lanes.literal_value)
    emit = _emitting(lambda builder, address, *_: _load(builder, address, vector.llvm))
    return vector(_ADDRESS, kind, lanes), emit


@_intrinsic
def store(_: Any, address: Any, vector: Any) -> Any:
    return types.void(_ADDRESS, vector), _emitting(_store)


@_intrinsic
def store_nontemporal(_: Any, address: Any, vector: Any) -> Any:
    """Store past the caches, at a multiple of eight lanes. Call `fence` afterwards."""

    def emit(builder: Any, address: Any, value: Any) -> None:
        pointer = builder.inttoptr(address, value.type.as_pointer())
        written = builder.store(value, pointer, align=int(vector.kind[1:]))
        written.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

    return types.void(_ADDRESS, vector), _emitting(emit)


@_intrinsic
def fence(_: Any) -> Any:
    """Make streamed writes visible to other threads."""

    def emit(builder: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), _emitting(emit)


@_intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start loading a cache line. Any address is safe."""

    def emit(builder: Any, address: Any) -> None:
        arguments = [builder.inttoptr(address, _BYTE.as_pointer()), _INT(0), _INT(3), _INT(1)]
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, arguments)

    return types.void(_ADDRESS), _emitting(emit)


@_intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(builder: Any, target: Any, source: Any, count: Any) -> None:
        ends = (builder.inttoptr(address, _BYTE.as_pointer()) for address in (target, source))
        cgutils.raw_memcpy(builder, *ends, count, 1)

    return types.void(_ADDRESS, _ADDRESS, types.int64), _emitting(emit)


@_intrinsic
def convert(_: Any, vector: Any, kind: Any) -> Any:
    """The same numbers as another kind. Floats round to nearest, or down if made whole."""
    made = _Vector(kind.literal_value, vector.lanes)
    wider = int(made.kind[1:]) > int(vector.kind[1:])
    instruction = {
        "uu": "zext" if wider else "trunc",
        "ff": "fpext" if wider else "fptrunc",
        "uf": "uitofp",
        "fu": "fptoui",
    }[vector.kind[0] + made.kind[0]]
    emit = _emitting(lambda builder, value, _: getattr(builder, instruction)(value, made.llvm))
    return made(vector, kind), emit


@_intrinsic
def multiply_high(_: Any, left: Any, right: Any) -> Any:
    """The top half of each product of 16-bit lanes, which is one instruction."""
    wide = _Vector(U32, left.lanes).llvm

    def emit(builder: Any, *factors: Any) -> Any:
        product = builder.mul(*(builder.zext(factor, wide) for factor in factors))
        return builder.trunc(builder.lshr(product, wide([16] * left.lanes)), left.llvm)

    return left(left, right), _emitting(emit)


@_intrinsic
def reverse(_: Any, vector: Any, group: Any) -> Any:
    """The groups of so many lanes, last first. Lanes left over go from the start to the end."""
    size = group.literal_value
    starts = range(vector.lanes - size, -1, -size)
    picks = [*(start + lane for start in starts for lane in range(size)), *range(starts[-1])]
    emit = _emitting(lambda builder, value, _: _shuffle(builder, value, value, picks))
    return vector(vector, group), emit


@_intrinsic
def load_channel(_: Any, address: Any) -> Any:
    """Every third of the 22 bytes at `address`, as eight floats."""
    # Each half of a register picks from its own load, which takes a single instruction.
    places, zero = (0, 3, 6, 9, 22, 25, 28, 31), 32
    picks = [pick for place in places for pick in (place, zero, zero, zero)]

    def emit(builder: Any, address: Any) -> Any:
        halves = (_load(builder, address, _Vector(U8, 16).llvm, offset) for offset in (0, 6))
        both = _shuffle(builder, next(halves), next(halves), range(32))
        spread = _shuffle(builder, both, both.type(None), picks)
        return builder.sitofp(builder.bitcast(spread, _Vector(U32, 8).llvm), _Vector(F32, 8).llvm)

    return _Vector(F32, 8)(_ADDRESS), _emitting(emit)


@_intrinsic
def transpose(_: Any, target: Any, source: Any) -> Any:
    """Two blocks of 8 × 8 16-bit words at once.

    Each side is an address, the bytes from row to row, and those from one block to the other.
    """
    side, half = types.UniTuple(types.int64, 3), _Vector(U16, 8).llvm
    low = [block + lane + other for block in (0, 8) for lane in range(4) for other in (0, 16)]

    def places(builder: Any, given: Any) -> list[tuple[Any, Any]]:
        address, row_step, block_step = cgutils.unpack_tuple(builder, given, 3)
        rows = [builder.add(address, builder.mul(row_step, address.type(n))) for n in range(8)]
        return [(row, builder.add(row, block_step)) for row in rows]

    def emit(builder: Any, target: Any, source: Any) -> None:
        rows = [
            _shuffle(builder, _load(builder, one, half), _load(builder, other, half), range(16))
            for one, other in places(builder, source)
        ]
        for _ in range(3):  # interleaving the two halves three times transposes eight rows
            rows = [
                _shuffle(builder, rows[row], rows[row + 4], [pick + shift for pick in low])
                for row in range(4)
                for shift in (0, 4)
            ]
        for row, pair in zip(rows, places(builder, target), strict=True):
            for address, first in zip(pair, (0, 8), strict=True):
                _store(builder, address, _shuffle(builder, row, row, range(first, first + 8)))

    return types.void(side, side), _emitting(emit)


def _define(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    @_intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        name = ("f" if left.kind[0] == "f" else "") + instruction
        return left(left, right), _emitting(lambda builder, *args: getattr(builder, name)(*args))

    def choose(left, right):  # type: ignore[no-untyped-def]  # numba compares the annotations
        if isinstance(left, _Vector) and left == right:
            return lambda left, right: apply(left, right)
        return None

    extending.overload(operation)(choose)


_define(operator.add, "add")
_define(operator.iadd, "add")
_define(operator.mul, "mul")
_define(operator.and_, "and_")
_define(operator.rshift, "lshr")
