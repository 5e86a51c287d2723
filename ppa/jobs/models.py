"""Finding a model by name or by reference: a function from a batch size to `(model, inputs, loss)`.

`ppa --help` lists the names, so torch is imported only where it is used.
"""

from collections.abc import Callable
from typing import Any

from ppa import flags
from ppa.errors import InputError, unknown_name_text
from ppa.pipeline import user_code

Workload = tuple[Any, tuple[Any, ...], Callable[[Any], Any]]
ModelReference = str | Callable[[int], Any]

OPTIMIZERS = ("sgd", "adam")
BUILT_IN_MODELS = (
    "lenet",
    "alexnet",
    "googlenet",
    "inception_v3",
    "resnet50",
    "dlrm",
    "transformer",
)
"""Each names a function of `ppa.jobs.networks`."""


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def resolve_model(model: ModelReference) -> ModelReference:
    """A built-in model's exact name, or a reference that holds in any folder. Nothing is run."""
    if callable(model) or ":" in model:
        return flags.parse_value("MODEL", user_code.absolute_reference, model)  # type: ignore[return-value]
    for name in BUILT_IN_MODELS:
        if _normalize_name(name) == _normalize_name(model):
            return name
    raise InputError(
        f"{unknown_name_text('model', model, BUILT_IN_MODELS)} For your own, give FILE.py:FUNCTION."
    )


def workload_factory(model: ModelReference) -> Callable[[int], Any]:
    return user_code.import_callable(
        f"ppa.jobs.networks:{model}" if model in BUILT_IN_MODELS else model
    )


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
