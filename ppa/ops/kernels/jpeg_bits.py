"""Reading a JPEG's bytes, and its stream of bits, in which each byte's highest bit comes first.

Memory is given by its address.
"""

from typing import Any

from llvmlite import ir
from numba import types

from ppa.native import subroutine
from ppa.ops.kernels.vectors import U8, emitting, intrinsic, load, store

_BYTE, _SHORT, _WORD = map(ir.IntType, (8, 16, 64))
_RUN_BYTES = 32


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


@intrinsic
def load_byte(_: Any, address: Any) -> Any:
    def emit(builder: Any, address: Any) -> Any:
        return builder.zext(_load(builder, address, _BYTE), _WORD)

    return types.int64(types.int64), emitting(emit)


@intrinsic
def store_byte(_: Any, address: Any, value: Any) -> Any:
    def emit(builder: Any, address: Any, value: Any) -> None:
        builder.store(builder.trunc(value, _BYTE), builder.inttoptr(address, _BYTE.as_pointer()))

    return types.void(types.int64, types.int64), emitting(emit)


@intrinsic
def store_short(_: Any, address: Any, value: Any) -> Any:
    def emit(builder: Any, address: Any, value: Any) -> None:
        pointer = builder.inttoptr(address, _SHORT.as_pointer())
        builder.store(builder.trunc(value, _SHORT), pointer)

    return types.void(types.int64, types.int64), emitting(emit)


@intrinsic
def peek(_: Any, stream: Any, bit: Any) -> Any:
    """A word whose top 57 bits are the stream's, from `bit` on. It reads eight bytes."""

    def emit(builder: Any, stream: Any, bit: Any) -> Any:
        word = _load(builder, builder.add(stream, builder.lshr(bit, _WORD(3))), _WORD)
        return builder.shl(builder.bswap(word), builder.and_(bit, _WORD(7)))

    return types.int64(types.int64, types.int64), emitting(emit)


@intrinsic
def top_bits(_: Any, word: Any, count: Any) -> Any:
    """The number in a word's top bits, of which there are 1 to 64. `count` is taken modulo 64."""

    def emit(builder: Any, word: Any, count: Any) -> Any:
        return builder.lshr(word, builder.and_(builder.neg(count), _WORD(63)))

    return types.int64(types.int64, types.int64), emitting(emit)


@intrinsic
def signed_value(_: Any, bits: Any, size: Any) -> Any:
    """The coefficient that the lowest `size` bits stand for. It is negative if the first is 0."""

    def emit(builder: Any, bits: Any, size: Any) -> Any:
        mask = builder.sub(builder.shl(_WORD(1), size), _WORD(1))
        value = builder.and_(bits, mask)
        negative = builder.sub(value, mask)
        # In arithmetic, since a branch on the sign would be mispredicted half the time.
        is_negative = builder.ashr(builder.add(value, negative), _WORD(63))
        return builder.sub(value, builder.and_(mask, is_negative))

    return types.int64(types.int64, types.int64), emitting(emit)


@intrinsic
def _bytes_before_ff(_: Any, address: Any) -> Any:
    """How many of the next `_RUN_BYTES` come before the first 0xFF."""

    def emit(builder: Any, address: Any) -> Any:
        run = _load(builder, address, ir.VectorType(_BYTE, _RUN_BYTES))
        found = builder.icmp_unsigned("==", run, run.type([0xFF] * _RUN_BYTES))
        mask = builder.bitcast(found, ir.IntType(_RUN_BYTES))
        return builder.zext(builder.cttz(mask, ir.IntType(1)(0)), _WORD)

    return types.int64(types.int64), emitting(emit)


@subroutine
def copy_until_ff(target: int, source: int, end: int) -> int:
    """Copy at least the bytes before the next 0xFF, and return their number. It stops at `end`."""
    count = 0
    while source + count + _RUN_BYTES <= end:
        store(target + count, load(source + count, U8, _RUN_BYTES))
        plain = _bytes_before_ff(source + count)
        if plain < _RUN_BYTES:
            return int(count + plain)
        count += _RUN_BYTES
    while source + count < end and load_byte(source + count) != 0xFF:
        store_byte(target + count, load_byte(source + count))
        count += 1
    return count
