"""SIMD vectors and raw memory access for numba kernels. LLVM fits them to the CPU's registers.

Addresses are integers. The kind of a vector's lanes, and their number, must be constants. In
arithmetic with a vector, a plain number stands for a vector of it.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

U8, U16, U32, I32, F16, F32, F64 = "u8", "u16", "u32", "i32", "f16", "f32", "f64"
_TRUTH = "b1"

_BYTE, _INT = ir.IntType(8), ir.IntType(32)
_LANES = {_TRUTH: ir.IntType(1), U8: _BYTE, U16: ir.IntType(16), U32: _INT, I32: _INT}
_LANES |= {F16: ir.HalfType(), F32: ir.FloatType(), F64: ir.DoubleType()}
_SCALARS = {U8: types.uint8, U16: types.uint16, U32: types.uint32, I32: types.int32}
_SCALARS |= {F32: types.float32, F64: types.float64}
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


def intrinsic(define: Callable[..., Any]) -> Any:
    """Declares an intrinsic by a function from its arguments' types to signature and emitter."""
    return extending.intrinsic(prefer_literal=True)(define)


def emitting(emit: Callable[..., Any]) -> Any:
    """numba's form of a function that takes LLVM's builder and the intrinsic's arguments."""
    return lambda _context, builder, _signature, args: emit(builder, *args)


def _load(builder: Any, address: Any, vector: Any, offset: int = 0) -> Any:
    at = builder.add(address, address.type(offset))
    return builder.load(builder.inttoptr(at, vector.as_pointer()), align=1)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _shuffle(builder: Any, first: Any, second: Any, picks: Sequence[int]) -> Any:
    order = ir.Constant(ir.VectorType(_INT, len(picks)), list(picks))
    return builder.shuffle_vector(first, second, order)


@intrinsic
def address_of(_: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.ptrtoint(data, ir.IntType(64))

    return _ADDRESS(array), emit


@intrinsic
def pointer_to(_: Any, address: Any, kind: Any) -> Any:
    """A pointer to single numbers, which is indexed like an array, with no check of its bounds."""
    pointer = types.CPointer(_SCALARS[kind.literal_value])
    to = _LANES[kind.literal_value].as_pointer()
    emit = emitting(lambda builder, address, _: builder.inttoptr(address, to))
    return pointer(_ADDRESS, kind), emit


def _as_vector(context: Any, builder: Any, value: Any, given: Any, vector: _Vector) -> Any:
    """`value`, of the type `given`, which is `vector` or else a number to put in each lane."""
    if given == vector:
        return value
    value = context.cast(builder, value, given, _SCALARS[vector.kind])
    one = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INT(0))
    return _shuffle(builder, one, one, [0] * vector.lanes)


@intrinsic
def splat(_: Any, value: Any, kind: Any, lanes: Any) -> Any:
    """A vector with `value` in every lane."""
    vector = _Vector(kind.literal_value, lanes.literal_value)

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return _as_vector(context, builder, args[0], value, vector)

    return vector(value, kind, lanes), emit


@intrinsic
def load(_: Any, address: Any, kind: Any, lanes: Any) -> Any:
    vector = _Vector(kind.literal_value, lanes.literal_value)
    emit = emitting(lambda builder, address, *_: _load(builder, address, vector.llvm))
    return vector(_ADDRESS, kind, lanes), emit


@intrinsic
def store(_: Any, address: Any, vector: Any) -> Any:
    return types.void(_ADDRESS, vector), emitting(_store)


@intrinsic
def store_nontemporal(_: Any, address: Any, vector: Any) -> Any:
    """Store past the caches, at a multiple of eight lanes. Call `fence` afterwards."""

    def emit(builder: Any, address: Any, value: Any) -> None:
        pointer = builder.inttoptr(address, value.type.as_pointer())
        written = builder.store(value, pointer, align=int(vector.kind[1:]))
        written.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

    return types.void(_ADDRESS, vector), emitting(emit)


@intrinsic
def fence(_: Any) -> Any:
    """Make streamed writes visible to other threads."""

    def emit(builder: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emitting(emit)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start loading a cache line. Any address is safe."""

    def emit(builder: Any, address: Any) -> None:
        arguments = [builder.inttoptr(address, _BYTE.as_pointer()), _INT(0), _INT(3), _INT(1)]
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, arguments)

    return types.void(_ADDRESS), emitting(emit)


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(builder: Any, target: Any, source: Any, count: Any) -> None:
        ends = (builder.inttoptr(address, _BYTE.as_pointer()) for address in (target, source))
        cgutils.raw_memcpy(builder, *ends, count, 1)

    return types.void(_ADDRESS, _ADDRESS, types.int64), emitting(emit)


@intrinsic
def convert(_: Any, vector: Any, kind: Any) -> Any:
    """The same numbers as another kind. Floats round to nearest, or towards 0 if made whole."""
    made = _Vector(kind.literal_value, vector.lanes)
    wider = int(made.kind[1:]) > int(vector.kind[1:])
    instruction = {
        "uu": "zext" if wider else "trunc",
        "ui": "zext",
        "iu": "trunc",
        "ff": "fpext" if wider else "fptrunc",
        "uf": "uitofp",
        "if": "sitofp",
        "fu": "fptoui",
        "fi": "fptosi",
    }[vector.kind[0] + made.kind[0]]
    emit = emitting(lambda builder, value, _: getattr(builder, instruction)(value, made.llvm))
    return made(vector, kind), emit


@intrinsic
def multiply_high(_: Any, left: Any, right: Any) -> Any:
    """The top half of each product of 16-bit lanes, which is one instruction."""
    wide = _Vector(U32, left.lanes).llvm

    def emit(builder: Any, *factors: Any) -> Any:
        product = builder.mul(*(builder.zext(factor, wide) for factor in factors))
        return builder.trunc(builder.lshr(product, wide([16] * left.lanes)), left.llvm)

    return left(left, right), emitting(emit)


@intrinsic
def reverse(_: Any, vector: Any, group: Any) -> Any:
    """The groups of so many lanes, last first. Lanes left over go from the start to the end."""
    size = group.literal_value
    starts = range(vector.lanes - size, -1, -size)
    picks = [*(start + lane for start in starts for lane in range(size)), *range(starts[-1])]
    emit = emitting(lambda builder, value, _: _shuffle(builder, value, value, picks))
    return vector(vector, group), emit


@intrinsic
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

    return _Vector(F32, 8)(_ADDRESS), emitting(emit)


@intrinsic
def lanes_from(_: Any, vector: Any, first: Any, count: Any) -> Any:
    """A shorter vector, of `count` lanes from the `first` on."""
    picks = range(first.literal_value, first.literal_value + count.literal_value)
    emit = emitting(lambda builder, value, *_: _shuffle(builder, value, value, picks))
    return _Vector(vector.kind, len(picks))(vector, first, count), emit


@intrinsic
def load_rgb(_: Any, address: Any) -> Any:
    """The red, green and blue of 16 pixels, as three vectors of I32. It reads 64 bytes."""
    channels = types.UniTuple(_Vector(I32, 16), 3)

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        pixels = _load(builder, args[0], _Vector(U8, 64).llvm)
        picked = (_shuffle(builder, pixels, pixels, range(first, 48, 3)) for first in range(3))
        widened = [builder.zext(channel, channels.dtype.llvm) for channel in picked]
        return context.make_tuple(builder, channels, widened)

    return channels(_ADDRESS), emit


@intrinsic
def store_rgb(_: Any, address: Any, red: Any, green: Any, blue: Any) -> Any:
    """Store three vectors of 16 bytes as pixels."""
    picks = [16 * channel + pixel for pixel in range(16) for channel in range(3)]

    def emit(builder: Any, address: Any, red: Any, green: Any, blue: Any) -> None:
        both, last = (_shuffle(builder, *pair, range(32)) for pair in ((red, green), (blue, blue)))
        _store(builder, address, _shuffle(builder, both, last, picks))

    return types.void(_ADDRESS, red, green, blue), emitting(emit)


@intrinsic
def transpose(_: Any, target: Any, source: Any, kind: Any) -> Any:
    """Two square blocks at once, whose rows have 16 bytes: of 16 U8 or of 8 U16.

    Each side is an address, the bytes from row to row, and those from one block to the other.
    """
    size = 128 // int(kind.literal_value[1:])
    side, half = types.UniTuple(types.int64, 3), size // 2
    line = _Vector(kind.literal_value, size).llvm
    lanes = (block + lane for block in (0, size) for lane in range(half))
    low = [lane + other for lane in lanes for other in (0, 2 * size)]

    def places(builder: Any, given: Any) -> list[tuple[Any, Any]]:
        address, row_step, block_step = cgutils.unpack_tuple(builder, given, 3)
        rows = [builder.add(address, builder.mul(row_step, address.type(n))) for n in range(size)]
        return [(row, builder.add(row, block_step)) for row in rows]

    def emit(builder: Any, target: Any, source: Any, _: Any) -> None:
        rows = [
            _shuffle(
                builder, _load(builder, one, line), _load(builder, other, line), range(2 * size)
            )
            for one, other in places(builder, source)
        ]
        for _ in range(half.bit_length()):  # interleaving the halves log₂(size) times transposes
            rows = [
                _shuffle(builder, rows[row], rows[row + half], [pick + shift for pick in low])
                for row in range(half)
                for shift in (0, half)
            ]
        for row, pair in zip(rows, places(builder, target), strict=True):
            for address, first in zip(pair, (0, size), strict=True):
                _store(builder, address, _shuffle(builder, row, row, range(first, first + size)))

    return types.void(side, side, kind), emitting(emit)


def _compare(builder: Any, kind: str, symbol: str, left: Any, right: Any) -> Any:
    compare = {"f": builder.fcmp_ordered, "i": builder.icmp_signed, "u": builder.icmp_unsigned}
    return compare[kind[0]](symbol, left, right)


def _smaller(builder: Any, kind: str, left: Any, right: Any) -> Any:
    return builder.select(_compare(builder, kind, "<", left, right), left, right)


def _larger(builder: Any, kind: str, left: Any, right: Any) -> Any:
    return builder.select(_compare(builder, kind, ">", left, right), left, right)


def _lane_by_lane(operation: Callable[..., Any], *operands: Any) -> Any:
    """The signature and emitter of `operation(builder, kind, *vectors)`. The first is a vector."""
    vector = operands[0]

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        vectors = (
            _as_vector(context, builder, *it, vector) for it in zip(args, operands, strict=True)
        )
        return operation(builder, vector.kind, *vectors)

    return vector(*operands), emit


@intrinsic
def minimum(_: Any, vector: Any, other: Any) -> Any:
    return _lane_by_lane(_smaller, vector, other)


@intrinsic
def maximum(_: Any, vector: Any, other: Any) -> Any:
    return _lane_by_lane(_larger, vector, other)


@intrinsic
def to_bytes(_: Any, vector: Any) -> Any:
    """Floats or I32, clipped to 0–255 and rounded down, as U8."""
    whole, made = _Vector(I32, vector.lanes).llvm, _Vector(U8, vector.lanes)

    def emit(builder: Any, value: Any) -> Any:
        value = _larger(builder, vector.kind, value, value.type([0] * vector.lanes))
        value = _smaller(builder, vector.kind, value, value.type([255] * vector.lanes))
        return builder.trunc(
            value if vector.kind == I32 else builder.fptosi(value, whole), made.llvm
        )

    return made(vector), emitting(emit)


@intrinsic
def floor(_: Any, vector: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        name = f"llvm.floor.v{vector.lanes}{vector.kind}"
        kind = ir.FunctionType(value.type, [value.type])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [value])

    return vector(vector), emitting(emit)


@intrinsic
def where(_: Any, condition: Any, vector: Any, otherwise: Any) -> Any:
    """As NumPy's, for a condition that comes of comparing vectors."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        other = _as_vector(context, builder, args[2], otherwise, vector)
        return builder.select(args[0], args[1], other)

    return vector(condition, vector, otherwise), emit


def _define(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    """Make an operator work on vectors, by llvmlite's instruction or symbol of comparison."""
    compares = not instruction[0].isalpha()

    def vector_among(left: Any, right: Any) -> Any:
        vectors = {it for it in (left, right) if not isinstance(it, types.Number)}
        return vectors.pop() if len(vectors) == 1 else None

    def result_type(left: Any, right: Any) -> Any:
        if not isinstance(vector := vector_among(left, right), _Vector):
            return None
        return _Vector(_TRUTH, vector.lanes) if compares else vector

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = vector_among(*signature.args)
        given = zip(args, signature.args, strict=True)
        operands = [_as_vector(context, builder, *it, vector) for it in given]
        if compares:
            return _compare(builder, vector.kind, instruction, *operands)
        prefix = {"u": "l", "i": "a"} if instruction == "shr" else {"f": "f"}
        return getattr(builder, prefix.get(vector.kind[0], "") + instruction)(*operands)

    extending.type_callable(operation)(lambda _: result_type)
    for pair in ((_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)):
        extending.lower_builtin(operation, *pair)(emit)


_define(operator.add, "add")
_define(operator.iadd, "add")
_define(operator.sub, "sub")
_define(operator.mul, "mul")
_define(operator.truediv, "div")
_define(operator.and_, "and_")
_define(operator.rshift, "shr")
_define(operator.eq, "==")
_define(operator.lt, "<")
_define(operator.ge, ">=")
