"""Vector code that turns a JPEG's coefficients into RGB pixels, in the arithmetic of libjpeg.

Its accurate integer transform, its interpolation of colours and its conversion from YCbCr are all
in fixed point. The same constants and roundings therefore give the same bits on every CPU.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types

from ppa.ops.kernels.vectors import emitting, intrinsic

LANES = 16
"""The pixels that the functions for rows take at a time."""

_BYTE, _SHORT, _INT, _LONG = map(ir.IntType, (8, 16, 32, 64))
_COSINE_BITS, _EXTRA_BITS, _COLOUR_BITS = 13, 2, 16
_MAX_COLUMN_SUM, _MAX_OVERSHOOT = 2900, 384
"""Within these, a block overflows none of the 16-bit numbers or tables that builds of libjpeg use.
One that was made from 8-bit pixels is within them, unless it was quantised very coarsely."""


@dataclass(frozen=True)
class _Lanes:
    """An LLVM vector of signed integers, whose operators emit instructions."""

    builder: Any
    value: Any

    @classmethod
    def load(cls, builder: Any, address: Any, kind: Any, count: int, offset: int = 0) -> "_Lanes":
        """Numbers from memory, widened to 32 bits. Only bytes are unsigned."""
        at = builder.add(address, _LONG(offset))
        loaded = builder.load(
            builder.inttoptr(at, ir.VectorType(kind, count).as_pointer()), align=1
        )
        widen = builder.zext if kind == _BYTE else builder.sext
        return cls(builder, widen(loaded, ir.VectorType(_INT, count)))

    def _operand(self, other: "_Lanes | int") -> Any:
        kind = self.value.type
        return kind([other] * kind.count) if isinstance(other, int) else other.value

    def _apply(self, instruction: str, other: "_Lanes | int") -> "_Lanes":
        emit = getattr(self.builder, instruction)
        return _Lanes(self.builder, emit(self.value, self._operand(other)))

    def __add__(self, other: "_Lanes | int") -> "_Lanes":
        return self._apply("add", other)

    def __sub__(self, other: "_Lanes | int") -> "_Lanes":
        return self._apply("sub", other)

    def __mul__(self, other: "_Lanes | int") -> "_Lanes":
        return self._apply("mul", other)

    def __or__(self, other: "_Lanes") -> "_Lanes":
        return self._apply("or_", other)

    def __lshift__(self, other: int) -> "_Lanes":
        return self._apply("shl", other)

    def __rshift__(self, other: int) -> "_Lanes":
        return self._apply("ashr", other)

    def _pick(self, comparison: str, other: "_Lanes | int") -> "_Lanes":
        """In each lane, this one's number if the comparison holds, else the other's."""
        holds = self.builder.icmp_signed(comparison, self.value, theirs := self._operand(other))
        return _Lanes(self.builder, self.builder.select(holds, self.value, theirs))

    def __abs__(self) -> "_Lanes":
        return self._pick(">", self * -1)

    def clamped(self) -> "_Lanes":
        return self._pick(">", 0)._pick("<", 255)

    def all_up_to(self, limit: int) -> Any:
        """Whether every lane is from 0 to `limit`."""
        beyond = self.builder.icmp_unsigned(">", self.value, self._operand(limit))
        mask = self.builder.bitcast(beyond, ir.IntType(self.value.type.count))
        return self.builder.icmp_unsigned("==", mask, mask.type(0))

    def shuffled(self, other: "_Lanes", picks: Iterable[int]) -> "_Lanes":
        order = list(picks)
        mask = ir.VectorType(_INT, len(order))(order)
        return _Lanes(self.builder, self.builder.shuffle_vector(self.value, other.value, mask))

    def zipped(self, other: "_Lanes") -> "_Lanes":
        """The lanes of the two in turn."""
        count = self.value.type.count
        return self.shuffled(other, (lane + side for lane in range(count) for side in (0, count)))

    def viewed_as(self, kind: Any) -> "_Lanes":
        count = self.value.type.count * self.value.type.element.width // kind.width
        return _Lanes(self.builder, self.builder.bitcast(self.value, ir.VectorType(kind, count)))

    def narrowed(self) -> "_Lanes":
        kind = ir.VectorType(_BYTE, self.value.type.count)
        return _Lanes(self.builder, self.builder.trunc(self.value, kind))


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _splat(builder: Any, number: Any, count: int) -> _Lanes:
    one = builder.insert_element(ir.VectorType(_INT, 1)(None), builder.trunc(number, _INT), _INT(0))
    return _Lanes(builder, one).shuffled(_Lanes(builder, one), [0] * count)


def _cosines(*terms: int) -> int:
    """√2 times a sum of cosines of multiples of π/16, in fixed point. Negative terms subtract."""
    total = sum(math.copysign(math.cos(term * math.pi / 16), term) for term in terms)
    return round(math.sqrt(2) * total * (1 << _COSINE_BITS))


def _inverse_dct(x: Sequence[_Lanes], shift: int, level: int = 0) -> list[_Lanes]:
    """The 8-point transform of Loeffler, Ligtenberg and Moschytz, in each lane, plus `level`."""
    base = (x[0] << _COSINE_BITS) + ((1 << (shift - 1)) + (level << shift))
    plus, minus = base + (x[4] << _COSINE_BITS), base - (x[4] << _COSINE_BITS)
    shared = (x[2] + x[6]) * _cosines(6)
    outer, inner = shared + x[2] * _cosines(2, -6), shared - x[6] * _cosines(2, 6)
    even = [plus + outer, minus + inner, minus - inner, plus - outer]

    shared = (x[1] + x[5] + (x[3] + x[7])) * _cosines(3)
    of_1_5 = shared + (x[1] + x[5]) * _cosines(5, -3)
    of_3_7 = shared + (x[3] + x[7]) * _cosines(-3, -5)
    of_1_7, of_3_5 = (x[1] + x[7]) * _cosines(7, -3), (x[3] + x[5]) * _cosines(-1, -3)
    odd = [
        x[1] * _cosines(1, 3, -5, -7) + of_1_5 + of_1_7,
        x[3] * _cosines(1, 3, 5, -7) + of_3_7 + of_3_5,
        x[5] * _cosines(1, 3, -5, 7) + of_1_5 + of_3_5,
        x[7] * _cosines(-1, 3, 5, -7) + of_3_7 + of_1_7,
    ]
    pairs = list(zip(even, odd, strict=True))
    return [(a + b) >> shift for a, b in pairs] + [(a - b) >> shift for a, b in pairs[::-1]]


def _transposed(rows: list[_Lanes]) -> list[_Lanes]:
    """8 × 8 numbers transposed, by shuffles that are each one instruction on 256-bit registers."""
    rounds = (
        (2, (0, 8, 1, 9, 4, 12, 5, 13), 2),
        (1, (0, 8, 1, 9, 4, 12, 5, 13), 2),
        (4, (0, 1, 2, 3, 8, 9, 10, 11), 4),
    )
    for distance, picks, to_upper in rounds:
        rows = [
            rows[row & ~distance].shuffled(
                rows[row | distance], (it + (to_upper if row & distance else 0) for it in picks)
            )
            for row in range(8)
        ]
    return rows


@intrinsic
def transform_block(_: Any, target: Any, stride: Any, block: Any, factors: Any) -> Any:
    """Write the 8 × 8 samples of a block of int16 coefficients, and set those back to zero.

    `factors` is its quantisation table, as int32. False if the samples might not be libjpeg's.
    """

    def emit(builder: Any, target: Any, stride: Any, block: Any, factors: Any) -> Any:
        rows = [
            _Lanes.load(builder, block, _SHORT, 8, 16 * row)
            * _Lanes.load(builder, factors, _INT, 8, 32 * row)
            for row in range(8)
        ]
        _store(builder, block, ir.VectorType(_SHORT, 64)(None))
        columns = _transposed(_inverse_dct(rows, _COSINE_BITS - _EXTRA_BITS))
        columns = _inverse_dct(columns, _COSINE_BITS + _EXTRA_BITS + 3, level=128)
        left, right = (
            a.clamped() | b.clamped() << 8 | c.clamped() << 16 | d.clamped() << 24
            for a, b, c, d in (columns[:4], columns[4:])
        )
        words = left.zipped(right).viewed_as(_LONG).value
        for row in range(8):
            address = builder.add(target, builder.mul(stride, _LONG(row)))
            _store(builder, address, builder.extract_element(words, _INT(row)))
        sums, samples = abs(rows[0]), columns[0] + _MAX_OVERSHOOT
        for other in range(1, 8):
            sums, samples = sums + abs(rows[other]), samples | (columns[other] + _MAX_OVERSHOOT)
        fits = samples.all_up_to(255 + 2 * _MAX_OVERSHOOT)
        return builder.and_(sums.all_up_to(_MAX_COLUMN_SUM), fits)

    return types.boolean(*[types.int64] * 4), emitting(emit)


def _blend_rows(builder: Any, near: Any, far: Any, offset: int = 0) -> _Lanes:
    """Four times the samples that lie a quarter of the way from one row to another."""
    ours, theirs = (_Lanes.load(builder, row, _BYTE, LANES, offset) for row in (near, far))
    return ours * 3 + theirs


@intrinsic
def upsample_down(_: Any, target: Any, near: Any, far: Any, rounding: Any) -> Any:
    """Interpolate `LANES` samples between two rows. `rounding` is in quarters."""

    def emit(builder: Any, target: Any, near: Any, far: Any, rounding: Any) -> None:
        blended = _blend_rows(builder, near, far) + _splat(builder, rounding, LANES)
        _store(builder, target, (blended >> 2).narrowed().value)

    return types.void(*[types.int64] * 4), emitting(emit)


@intrinsic
def upsample_across(_: Any, target: Any, near: Any, far: Any, even: Any, odd: Any) -> Any:
    """Interpolate `LANES` samples between two rows, and then to twice as many along the row.

    It reads one more on each side. `even` and `odd` are the outputs' roundings, in sixteenths.
    """

    def emit(builder: Any, target: Any, near: Any, far: Any, *roundings: Any) -> None:
        before, own, after = (_blend_rows(builder, near, far, offset) for offset in (-1, 0, 1))
        even, odd = (
            ((own * 3 + other + _splat(builder, rounding, LANES)) >> 4).narrowed()
            for other, rounding in zip((before, after), roundings, strict=True)
        )
        _store(builder, target, even.zipped(odd).value)

    return types.void(*[types.int64] * 5), emitting(emit)


@intrinsic
def convert_to_rgb(_: Any, target: Any, luma: Any, blue: Any, red: Any) -> Any:
    """Write `LANES` RGB pixels, from a row of each of Y, Cb and Cr."""

    def fixed(factor: float) -> int:
        return round(factor * (1 << _COLOUR_BITS))

    def emit(builder: Any, target: Any, *rows: Any) -> None:
        y, cb, cr = (_Lanes.load(builder, row, _BYTE, LANES) for row in rows)
        cb, cr = cb - 128, cr - 128
        offsets = cr * fixed(1.402), cb * fixed(-0.34414) + cr * fixed(-0.71414), cb * fixed(1.772)
        r, g, b = ((y + ((it + fixed(0.5)) >> _COLOUR_BITS)).clamped() for it in offsets)
        padded = (r | g << 8 | b << 16).viewed_as(_BYTE)
        picks = (4 * pixel + channel for pixel in range(LANES) for channel in range(3))
        _store(builder, target, padded.shuffled(padded, picks).value)

    return types.void(*[types.int64] * 4), emitting(emit)
