"""The work of torch's operators, from their arguments alone, which is all that a trace records."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ppa.jobs.forecast.work import OperatorWork, TensorSpec, tensors_in

OPERATOR_KINDS = ("linear", "bmm", "conv", "attention", "norm", "pool", "lookup", "reduce", "copy",
         "elementwise", "other")  # fmt: skip

WorkFormula = Callable[..., OperatorWork]
"""It takes the operator's name, then the operator's own arguments."""
_FORMULAS: dict[str, WorkFormula] = {}


def _formula(names: str) -> Callable[[WorkFormula], WorkFormula]:
    def register(rule: WorkFormula) -> WorkFormula:
        _FORMULAS.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


@_formula("mm addmm bmm baddbmm")
def _matmul(name: str, *args: Any) -> OperatorWork:
    *_, a, b = read = [it for it in args[:3] if isinstance(it, TensorSpec)]
    (*batch, rows, inner), columns = a.shape, b.shape[-1]
    kind, sizes = "bmm" if batch else "linear", (rows, columns, inner, *batch)
    return OperatorWork.of(
        kind, kind, 2 * math.prod(sizes), read, [a.like(*batch, rows, columns)], sizes=sizes,
        variant=(a.itemsize,), traits=(a.is_transposed, b.is_transposed, len(read) - 2),
    )  # fmt: skip


def _convolution_work(
    x: TensorSpec, weight: TensorSpec, y: TensorSpec, wanted: Sequence[bool] = ()
) -> OperatorWork:
    """`wanted` is whether the input and the weight get a gradient, in the backward pass."""
    (batch, inputs, *before), (outputs, each, *window), after = x.shape, weight.shape, y.shape[2:]
    stride, groups = max(round(before[-1] / after[-1]), 1), inputs // each
    sizes = (outputs, each, math.prod(after), batch)
    flops = 2 * math.prod(sizes) * math.prod(window) * (sum(wanted) if wanted else 1)
    made = [it for it, needed in zip((x, weight), wanted, strict=False) if needed]
    return OperatorWork.of(
        "conv_backward" if wanted else "conv", "conv", flops, [x, weight, *[y] * bool(wanted)],
        made if wanted else [y], sizes=sizes,
        variant=(x.itemsize, math.prod(window), stride, groups),
        traits=(
            window[-1] == math.prod(window), inputs < 4, each == 1 < groups, -after[-1] % 4,
            *wanted,
        ),
    )  # fmt: skip


@_formula("convolution")
def _convolution(
    _: str, x: TensorSpec, weight: TensorSpec, bias: Any, stride: list[int], padding: list[int],
    dilation: list[int], transposed: bool, more: list[int], groups: int,
) -> OperatorWork:  # fmt: skip
    sides, window, step, pad, apart = map(
        np.array, (x.shape[2:], weight.shape[2:], stride, padding, dilation)
    )
    reach = apart * (window - 1) + 1
    if transposed:  # which is the gradient of a convolution the other way
        after = (sides - 1) * step - 2 * pad + reach + np.array(more)
        y = x.like(x.shape[0], weight.shape[1] * groups, *after.tolist())
        return _convolution_work(y, weight, x, (True, False))
    after = (sides + 2 * pad - reach) // step + 1
    return _convolution_work(x, weight, x.like(x.shape[0], weight.shape[0], *after.tolist()))


@_formula("convolution_backward")
def _convolution_backward(
    _: str, grad: TensorSpec, x: TensorSpec, weight: TensorSpec, *rest: Any
) -> OperatorWork:
    transposed, wanted = rest[4], [bool(it) for it in rest[7][:2]]
    return _convolution_work(*((grad, weight, x) if transposed else (x, weight, grad)), wanted)


@_formula("cudnn_convolution_backward")
def _old_convolution_backward(
    _: str, x: TensorSpec, grad: TensorSpec, weight: TensorSpec, *rest: Any
) -> OperatorWork:
    return _convolution_work(x, weight, grad, (True, True))


@_formula("""native_batch_norm native_batch_norm_backward _native_batch_norm_legit cudnn_batch_norm
    cudnn_batch_norm_backward _native_batch_norm_legit_no_training _batch_norm_with_update
    batch_norm_backward native_group_norm native_group_norm_backward native_layer_norm
    native_layer_norm_backward _softmax _safe_softmax _softmax_backward_data _log_softmax
    _log_softmax_backward_data""")
def _norm(name: str, x: TensorSpec, *rest: Any) -> OperatorWork:
    base = next(it for it in ("batch_norm", "group_norm", "layer_norm", "softmax") if it in name)
    backward, shape = "backward" in name, x.shape or (1,)
    sizes = (shape[-1], math.prod(shape[:-1]))
    if base in ("batch_norm", "group_norm"):
        sizes = (math.prod(shape[2:]), shape[1], shape[0])  # type: ignore[assignment]
    x = x.like(*shape)
    return OperatorWork.of(
        base + "_backward" * backward,
        "norm",
        5 * x.elements,
        [x] * (1 + backward),
        [x],
        sizes=sizes,
    )


@_formula("""_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_efficient_attention
    _scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward""")
def _attention(name: str, *args: Any) -> OperatorWork:
    backward = name.endswith("backward")
    query, key, _ = three = args[backward : backward + 3]
    *heads, length, width = query.shape
    sizes = (length, key.shape[-2], width, math.prod(heads))
    return OperatorWork.of(
        "attention" + "_backward" * backward, "attention", (4 + 6 * backward) * math.prod(sizes),
        three, three if backward else [query], sizes=sizes, variant=(query.itemsize,),
    )  # fmt: skip


def _pool_work(name: str, x: TensorSpec, window: int, stride: int) -> OperatorWork:
    """Near enough, whatever the padding."""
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
def _lookup(
    name: str, table: TensorSpec, indices: TensorSpec, offsets: Any = None, *rest: Any
) -> OperatorWork:
    rows = table.like(indices.elements, table.shape[1])
    made = rows if name == "embedding" else table.like(offsets.elements, table.shape[1])
    return OperatorWork.of(
        name.removesuffix("_forward_only").strip("_"), "lookup", rows.elements, [indices, rows],
        [made], table_bytes=table.bytes, lookups=indices.elements,
    )  # fmt: skip


@_formula("embedding_dense_backward _embedding_bag_dense_backward _embedding_bag_backward")
def _lookup_backward(name: str, grad: TensorSpec, indices: TensorSpec, *rest: Any) -> OperatorWork:
    """It clears a gradient as large as the table, and adds to its rows."""
    bag = "bag" in name
    table = grad.like(int(rest[3 + ("dense" not in name) if bag else 0]), grad.shape[-1])
    rows = grad.like(indices.elements, grad.shape[-1])
    return OperatorWork.of(
        f"embedding{'_bag' * bag}_backward", "lookup", rows.elements, [grad, rows], [table],
        table_bytes=table.bytes, lookups=indices.elements,
    )  # fmt: skip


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
    """As if it reached every element, since a trace may not have the indices' shapes."""
    return OperatorWork.of(
        "index" + "_put" * ("put" in name or "add" in name), "copy", x.elements, [x], [x]
    )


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
    """`name` is an operator's without its `aten::`."""
    if name in _FORMULAS:
        return _FORMULAS[name]
    packet = getattr(torch.ops.aten, name.removeprefix("_foreach_"), None)
    overloads: list[str] = getattr(packet, "overloads", list)()
    pointwise = any(torch.Tag.pointwise in getattr(packet, it).tags for it in overloads)
    return _elementwise if pointwise else None


def operator_work(name: str, args: Sequence[Any]) -> OperatorWork | None:
    """None for an operator without a rule, and for arguments that a trace has left out."""
    try:
        work = rule(name, *args) if (rule := formula_for(name)) else None
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError):
        return None
    return work if work and work.bytes > 0 and all(work.sizes) else None
