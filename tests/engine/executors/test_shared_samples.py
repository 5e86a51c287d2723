import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import tv_tensors

import ppa
from conftest import assert_identical


class Items:
    """Large and small values of many kinds, which differ in size from item to item."""

    def __len__(self):
        return 90

    def __getitem__(self, number):
        large = torch.arange(100 * (100 + number)).reshape(100, -1) + number
        boxes = tv_tensors.BoundingBoxes([[0, 1, 2, number]], format="XYWH", canvas_size=(5, 99))
        return {
            "tensor": large,
            "mask": tv_tensors.Mask(large),
            "half": large.to(torch.bfloat16),
            "nested": {"array": np.asfortranarray(large.numpy()), "boxes": boxes},
            "scalar": torch.tensor(number),
        }


@pytest.mark.parametrize("batch_size", [1, 7])
def test_single_samples_come_from_workers_whole_and_stay_so_while_they_are_held(batch_size):
    original = DataLoader(Items(), batch_size, collate_fn=list)
    with ppa.Loader(ppa.from_torch(original, quiet=True), workers=2) as loader:
        first, second = list(loader), list(loader)
    assert_identical(first, list(original))
    first[0][0]["tensor"] += 1  # each is the caller's own
    assert_identical(second, list(original))
