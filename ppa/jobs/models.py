"""The built-in models, and users' own: functions from a batch size to `(model, inputs, loss)`."""

import functools
from collections.abc import Callable
from typing import Any

from ppa import flags
from ppa.errors import InputError, unknown_name_text
from ppa.pipeline import user_code

Workload = tuple[Any, tuple[Any, ...], Callable[[Any], Any]]
ModelReference = str | Callable[[int], Any]

OPTIMIZERS = ("sgd", "adam")


def supervised_workload(network: Any, inputs: tuple[Any, ...], labels: Any) -> Workload:
    """A workload with cross-entropy loss: over classes for integer labels, else binary."""
    from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

    network.register_buffer("_labels", labels, persistent=False)  # so that they move with it
    loss: Any = binary_cross_entropy_with_logits if labels.is_floating_point() else cross_entropy
    return network, inputs, lambda scores: loss(scores, network._labels)


def classification_workload(
    network: Any, batch_size: int, shape: tuple[int, ...], classes: int
) -> Workload:
    import torch

    inputs = (torch.randn(batch_size, *shape),)
    return supervised_workload(network, inputs, torch.randint(classes, (batch_size,)))


def dlrm(
    batch_size: int,
    tables: int = 8,
    rows: int = 50_000,
    width: int = 64,
    lookups: int = 20,
    bottom: tuple[int, ...] = (13, 512, 256),
    top: tuple[int, ...] = (512, 256),
) -> Workload:
    import torch

    from ppa.jobs.networks import Dlrm

    inputs = torch.randn(batch_size, bottom[0]), torch.randint(rows, (tables, batch_size, lookups))
    return supervised_workload(
        Dlrm(tables, rows, width, bottom, top), inputs, torch.rand(batch_size).round()
    )


def transformer(
    batch_size: int,
    words: int = 8000,
    length: int = 128,
    width: int = 256,
    heads: int = 4,
    depth: int = 4,
) -> Workload:
    import torch

    from ppa.jobs.networks import Transformer

    tokens, labels = torch.randint(words, (2, batch_size, length))
    return supervised_workload(
        Transformer(words, length, width, heads, depth), (tokens,), labels.flatten()
    )


def _lenet(batch_size: int) -> Workload:
    from ppa.jobs.networks import lenet

    return classification_workload(lenet(), batch_size, (1, 32, 32), 10)


def _imagenet(name: str, side: int, batch_size: int, **options: Any) -> Workload:
    import torchvision

    network = torchvision.models.get_model(name, **options)
    return classification_workload(network, batch_size, (3, side, side), 1000)


_ONE_HEAD: dict[str, Any] = {"aux_logits": False, "init_weights": False}
BUILT_IN_MODELS: dict[str, Callable[[int], Workload]] = {
    "lenet": _lenet,
    "alexnet": functools.partial(_imagenet, "alexnet", 224),
    "googlenet": functools.partial(_imagenet, "googlenet", 224, **_ONE_HEAD),
    "inception_v3": functools.partial(_imagenet, "inception_v3", 299, **_ONE_HEAD),
    "resnet50": functools.partial(_imagenet, "resnet50", 224),
    "dlrm": dlrm,
    "transformer": transformer,
}


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def resolve_model(model: ModelReference) -> ModelReference:
    """A built-in model's exact name, or a reference that holds in any folder. Nothing is run."""
    if callable(model) or ":" in model:
        return flags.parse_value("MODEL", user_code.absolute_reference, model)  # type: ignore[return-value]
    if found := [
        name for name in BUILT_IN_MODELS if _normalize_name(name) == _normalize_name(model)
    ]:
        return found[0]
    raise InputError(
        f"{unknown_name_text('model', model, BUILT_IN_MODELS)} For your own, give FILE.py:FUNCTION."
    )


def workload_factory(model: ModelReference) -> Callable[[int], Any]:
    return BUILT_IN_MODELS[model] if model in BUILT_IN_MODELS else user_code.import_callable(model)


def make_optimizer(name: str, weights: list[Any], rate: float = 1e-3, **options: Any) -> Any:
    import torch

    if name == "adam":
        return torch.optim.Adam(weights, rate, **options)
    return torch.optim.SGD(weights, rate, momentum=0.9, **options)


def make_workload(model: ModelReference, batch_size: int) -> Workload:
    """Build a model, its inputs and its loss, and check what a user's function returned."""
    import torch

    match workload_factory(model)(batch_size):
        case (torch.nn.Module() as network, inputs, loss) if callable(loss):
            return network, tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,), loss
    raise InputError(
        f"{user_code.callable_name(model)} must return (model, inputs, loss), so that "
        "loss(model(*inputs)) is a scalar."
    )
