"""What `from_torch` knows about other libraries' datasets and transforms: a file for each."""

from typing import Any

from ppa.pytorch.from_torch.libraries import albumentations, torch, torchvision


def flatten_transforms(transform: Any) -> list[Any]:
    """The single transforms in lists and `Compose`s. A subclass may do more, so it stays whole."""
    if isinstance(transform, list | tuple):
        return [step for member in transform for step in flatten_transforms(member)]
    for library in (torch, torchvision, albumentations):
        if (members := library.sequence_members(transform)) is not None:
            return flatten_transforms(members)
    return [transform]
