"""Formulas for the work of torch's operators, from their arguments, which a trace records too."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ppa.jobs.forecast.work import OperatorWork, TensorSpec, tensors_in

MATMUL_KINDS = ("linear", "bmm", "conv", "attention")
OPERATOR_KINDS = (*MATMUL_KINDS, "norm", "pool", "lookup", "reduce", "copy", "elementwise", "other")

WorkFormula = Callable[..., OperatorWork]
"""It takes the operator's name, then the operator's own arguments."""
_FORMULAS: dict[str, WorkFormula] = {}


def _formula(names: str) -> Callable[[WorkFormula], WorkFormula]:
    def register(formula: WorkFormula) -> WorkFormula:
        _FORMULAS.update(dict.fromkeys(names.split(), formula))
        return formula

    return register


@_formula("mm addmm bmm baddbmm")
def _matmul(name: str, *args: Any) -> OperatorWork:
    *_, a, b = read = [it for it in args[:3] if isinstance(it, TensorSpec)]
    (*batch, rows, inner), columns = a.shape, b.shape[-1]
    kind, sizes = "bmm" if batch else "linear", (rows, columns, inner, *batch)
    work = OperatorWork.of(kind, kind, 2 * math.prod(sizes), read, [a.like(*batch, rows, columns)])
    traits = (a.is_transposed, b.is_transposed, len(read) - 2)
    return work._replace(sizes=sizes, variant=(a.itemsize,), traits=traits)


def _convolution_work(
    x: TensorSpec, weight: TensorSpec, y: TensorSpec, needs_grad: Sequence[bool] = ()
) -> OperatorWork:
    """In the backward pass, `needs_grad` says whether the input and the weight get a gradient."""
    (batch, inputs, *before), (outputs, each, *window), after = x.shape, weight.shape, y.shape[2:]
    stride, groups = max(round(before[-1] / after[-1]), 1), inputs // each
    sizes, taps = (outputs, each, math.prod(after), batch), math.prod(window)
    flops = 2 * math.prod(sizes) * taps
    if needs_grad:
        made = list(itertools.compress((x, weight), needs_grad))
        work = OperatorWork.of("conv_backward", "conv", flops * len(made), [x, weight, y], made)
    else:
        work = OperatorWork.of("conv", "conv", flops, [x, weight], [y])
    traits = (window[-1] == taps, inputs < 4, each == 1 < groups, -after[-1] % 4, *needs_grad)
    return work._replace(
        sizes=sizes,
        variant=(x.itemsize, taps, stride, groups),
        traits=traits,
        family="" if groups == 1 else "depthwise" if each == 1 else "grouped",
        layout=(
            x.is_channels_last or weight.is_channels_last,
            taps == 1,
            -(outputs // groups) % 16,
        ),
    )


@_formula("convolution")
def _convolution(_: str, x: TensorSpec, weight: TensorSpec, bias: Any, *rest: Any) -> OperatorWork:
    stride, padding, dilation, transposed, output_padding, groups = rest
    sides, stride, padding = np.array(x.shape[2:]), np.array(stride), np.array(padding)
    reach = np.array(dilation) * (np.array(weight.shape[2:]) - 1) + 1
    if transposed:  # which is the gradient of a convolution the other way
        after = (sides - 1) * stride - 2 * padding + reach + np.array(output_padding)
        y = x.like(x.shape[0], weight.shape[1] * groups, *after.tolist())
        return _convolution_work(y, weight, x, (True, False))
    after = (sides + 2 * padding - reach) // stride + 1
    return _convolution_work(x, weight, x.like(x.shape[0], weight.shape[0], *after.tolist()))


@_formula("convolution_backward")
def _convolution_backward(_: str, grad: TensorSpec, x: TensorSpec, *rest: Any) -> OperatorWork:
    weight, transposed, needs_grad = rest[0], rest[5], [bool(it) for it in rest[8][:2]]
    return _convolution_work(*((grad, weight, x) if transposed else (x, weight, grad)), needs_grad)


@_formula("cudnn_convolution_backward")
def _cudnn_convolution_backward(_: str, *args: Any) -> OperatorWork:
    x, grad, weight = args[:3]
    return _convolution_work(x, weight, grad, (True, True))


@_formula("""native_batch_norm native_batch_norm_backward _native_batch_norm_legit cudnn_batch_norm
    cudnn_batch_norm_backward _native_batch_norm_legit_no_training _batch_norm_with_update
    batch_norm_backward native_group_norm native_group_norm_backward native_layer_norm
    native_layer_norm_backward _softmax _safe_softmax _softmax_backward_data _log_softmax
    _log_softmax_backward_data""")
def _norm(name: str, x: TensorSpec, *rest: Any) -> OperatorWork:
    base = next(it for it in ("batch_norm", "group_norm", "layer_norm", "softmax") if it in name)
    x = x.like(*x.shape or (1,))
    sizes: tuple[int, ...] = (x.shape[-1], math.prod(x.shape[:-1]))
    if base in ("batch_norm", "group_norm"):
        sizes = (math.prod(x.shape[2:]), x.shape[1], x.shape[0])
    name, read = (f"{base}_backward", [x, x]) if "backward" in name else (base, [x])
    return OperatorWork.of(name, "norm", 5 * x.elements, read, [x], sizes=sizes)


@_formula("""_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_efficient_attention
    _scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward""")
def _attention(name: str, *args: Any) -> OperatorWork:
    backward = name.endswith("backward")
    query, key, _ = read = args[1:4] if backward else args[:3]
    *heads, length, width = query.shape
    sizes = (length, key.shape[-2], width, math.prod(heads))
    name, factor, made = ("attention_backward", 10, read) if backward else ("attention", 4, [query])
    work = OperatorWork.of(name, "attention", factor * math.prod(sizes), read, made)
    return work._replace(sizes=sizes, variant=(query.itemsize,))


def _pool_work(name: str, x: TensorSpec, window: int, stride: int) -> OperatorWork:
    """Ignores the padding, which changes little."""
    planes, pixels = math.prod(x.shape[:-2]), math.prod(x.shape[-2:])
    y = x.like(planes, max(pixels // stride, 1))
    small = [y, y._replace(itemsize=8)] if "max" in name else [y]
    read, made = (small, [x.like(*x.shape)]) if "backward" in name else ([x], small)
    sizes, traits = (pixels, planes), (window, stride)
    return OperatorWork.of(
        name, "pool", y.elements * window, read, made, sizes=sizes, traits=traits
    )


@_formula("max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward")
def _pool(name: str, *args: Any) -> OperatorWork:
    given: list[Any] = [*args, []]
    x, window, stride = given[name.endswith("backward") :][:3]
    return _pool_work(name, x, *(it[0] * it[-1] for it in (window, stride or window)))


@_formula("_adaptive_avg_pool2d _adaptive_avg_pool2d_backward")
def _adaptive_pool(name: str, first: TensorSpec, second: Any) -> OperatorWork:
    x, after = (second, first.shape[-2:]) if name.endswith("backward") else (first, second)
    window = math.ceil(math.prod(x.shape[-2:]) / math.prod(after))
    return _pool_work(name, x, window, window)


@_formula("embedding _embedding_bag _embedding_bag_forward_only")
def _lookup(name: str, table: TensorSpec, indices: TensorSpec, *rest: Any) -> OperatorWork:
    rows = table.like(indices.elements, table.shape[1])
    made = rows if name == "embedding" else table.like(rest[0].elements, table.shape[1])
    name = name.removesuffix("_forward_only").strip("_")
    work = OperatorWork.of(name, "lookup", rows.elements, [indices, rows], [made])
    return work._replace(table_bytes=table.bytes, lookups=indices.elements)


@_formula("embedding_dense_backward _embedding_bag_dense_backward _embedding_bag_backward")
def _lookup_backward(name: str, grad: TensorSpec, indices: TensorSpec, *rest: Any) -> OperatorWork:
    """It clears a gradient as large as the table, and adds to its rows."""
    bag = "bag" in name
    table = grad.like(int(rest[3 + ("dense" not in name) if bag else 0]), grad.shape[-1])
    rows = grad.like(indices.elements, grad.shape[-1])
    name = "embedding_bag_backward" if bag else "embedding_backward"
    work = OperatorWork.of(name, "lookup", rows.elements, [grad, rows], [table])
    return work._replace(table_bytes=table.bytes, lookups=indices.elements)


@_formula("""sum mean amax amin max min argmax var std var_mean linalg_vector_norm logsumexp
    mse_loss binary_cross_entropy binary_cross_entropy_with_logits""")
def _reduce(name: str, x: TensorSpec, *rest: Any) -> OperatorWork:
    return OperatorWork.of(name, "reduce", x.elements, tensors_in([x, rest]), [])


@_formula("nll_loss_forward nll_loss_backward")
def _nll_loss(name: str, first: TensorSpec, second: TensorSpec, *rest: Any) -> OperatorWork:
    return OperatorWork.of(name, "reduce", 0, [], [second])


@_formula("cat stack")
def _concatenate(_: str, parts: Any, *rest: Any) -> OperatorWork:
    read = list(tensors_in(parts))
    made = read[0].like(sum(it.elements for it in read))
    return OperatorWork.of("cat", "copy", 0, read, [made])


@_formula("clone _to_copy copy_ fill_ zero_")
def _copy(name: str, x: TensorSpec, *rest: Any) -> OperatorWork:
    if name in ("fill_", "zero_"):
        return OperatorWork.of("fill_", "copy", 0, [x], [])
    read = [x, rest[0]] if name == "copy_" else [x]
    label = "copy_transposed" if any(it.is_transposed for it in read) else "copy"
    return OperatorWork.of(label, "copy", 0, read, [] if name == "copy_" else [x.like(*x.shape)])


@_formula("index index_select gather index_put index_put_ _index_put_impl_ scatter_add index_add")
def _index(name: str, x: TensorSpec, *rest: Any) -> OperatorWork:
    """Counts every element as reached, since a trace may not have the indices' shapes."""
    name = "index_put" if "put" in name or "add" in name else "index"
    return OperatorWork.of(name, "copy", x.elements, [x], [x])


@_formula("""bernoulli_ native_dropout native_dropout_backward hardtanh hardtanh_ hardtanh_backward
    hardswish hardswish_ hardswish_backward hardsigmoid_backward leaky_relu_backward elu_backward
    mse_loss_backward normal_ uniform_ masked_fill_ gelu gelu_backward tril triu""")
def _elementwise(name: str, *args: Any) -> OperatorWork:
    if name.startswith("_foreach_"):
        read = list(tensors_in(args))
        each = list(tensors_in(args[0]))
    else:
        read = [it for it in args if isinstance(it, TensorSpec)]
        widest = max(read, key=lambda it: (it.elements, it.itemsize))
        each = [widest.like(*np.broadcast_shapes(*(it.shape for it in read)))]
    work = OperatorWork.of(name, "elementwise", sum(it.elements for it in each), read, each)
    return work.in_place() if name.endswith("_") else work


@functools.cache
def formula_for(name: str) -> WorkFormula | None:
    """The work formula of an operator, named without its `aten::`, if it has one."""
    if name in _FORMULAS:
        return _FORMULAS[name]
    packet = getattr(torch.ops.aten, name.removeprefix("_foreach_"), None)
    overloads: list[str] = getattr(packet, "overloads", list)()
    pointwise = any(torch.Tag.pointwise in getattr(packet, it).tags for it in overloads)
    return _elementwise if pointwise else None


def operator_work(name: str, args: Sequence[Any]) -> OperatorWork | None:
    """The work of one call. None if it has no formula, or a trace has left out its arguments."""
    try:
        work = formula(name, *args) if (formula := formula_for(name)) else None
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError):
        return None
    return work if work and work.bytes > 0 and all(work.sizes) else None
