"""`from_torch` compares its pipeline with the dataset, and falls back where they differ."""

import collections
import contextlib
import dataclasses
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import ppa
from conftest import assert_identical, only_batch, pixels, write_photos
from ppa.engine import python_step
from ppa.ops.resizing import Resize
from ppa.pytorch.from_torch import isolation
from ppa.pytorch.from_torch.libraries import torchvision_transforms


class Made(Dataset):
    def __init__(self, make, transform=None, count=12):
        self.make, self.transform, self.count = make, transform, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(self, index)


def scene(dataset, index):
    image = tv_tensors.Image(torch.from_numpy(pixels(index, 8, 10)).permute(2, 0, 1))
    return dataset.transform(image, tv_tensors.Mask(image[0] > 99))


def scenes():
    return Made(scene, v2.Compose([v2.Resize((8, 10)), v2.RandomHorizontalFlip()]), count=64)


def aligned(pipeline, store=None):
    images, masks = only_batch(pipeline, store)
    return int((masks == (images[:, 0] > 99)).all(dim=(1, 2)).sum())


def test_masks_move_with_their_images_online_and_from_a_store():
    pipeline = ppa.from_torch(scenes(), swap=False)
    assert [stage.name for stage in pipeline.stages] == ["resize", "random_horizontal_flip"]
    assert aligned(pipeline) == aligned(pipeline, ppa.build(pipeline, "s", split="resize")) == 64


def test_an_engine_that_loses_a_masks_type_is_found_out(monkeypatch):
    trusted, own = ppa.from_torch(scenes(), swap=False), python_step.owned_copy

    def plain_copy(value):
        return value.clone().contiguous() if torch.is_tensor(value) else own(value)

    monkeypatch.setattr(python_step, "owned_copy", plain_copy)
    assert aligned(trusted) < 48
    pipeline = ppa.from_torch(scenes(), swap=False)
    assert (pipeline.stages, aligned(pipeline)) == ((), 64)
    assert "item[0] had the class Tensor, not Image" in pipeline.origin.summary


def test_an_op_that_differs_from_its_transform_is_not_swapped(photos, monkeypatch):
    monkeypatch.setattr(
        torchvision_transforms, "_op", lambda *_: Resize(size=(9, 9), interpolation="nearest")
    )
    dataset = ImageFolder(photos, v1.Compose([v1.Resize((9, 9)), v1.ToTensor()]))
    pipeline = ppa.from_torch(dataset)
    assert "Resize gave other values" in pipeline.origin.summary
    assert_identical(only_batch(pipeline), next(iter(DataLoader(dataset, 99))))


def test_a_split_at_which_a_store_would_lose_what_a_later_stage_uses_is_refused():
    def scan(dataset, index):
        image = Image.fromarray(pixels(index, 4, 4))
        image.info["dpi"] = index
        return dataset.transform(image)

    pipeline = ppa.from_torch(Made(scan, lambda image: image.info.get("dpi", -1)))
    assert only_batch(pipeline).tolist() == list(range(12))
    with pytest.raises(ppa.InputError, match="a store would change the result"):
        ppa.build(pipeline, "store", split="packed")


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    number: int


ITEMS = {
    "a size": lambda n: (torch.zeros(2), torch.Size([n, 3])),
    "mappings": lambda n: collections.OrderedDict(a=collections.UserDict(b=n, c=f"{n}")),
    "a default dict": lambda n: collections.defaultdict(list, a=n),
    "a named tuple": lambda n: Pair(f"{n}", Pair(n / 2, b"x")),
    "numpy's scalars": lambda n: (np.float32(n), np.uint8(n), np.bool_(n % 2), np.str_("a")),
    "keys that spell alike": lambda n: {"a.b": n, "a": {"b": -n}, 1: 2 * n, "1": 3 * n, "label": 7},
    "empty containers": lambda n: {"none": [], "n": n},
    "a field named index": lambda n: {"index": 2 * n, "x_length": n, "x": torch.ones(2)},
    "large integers": lambda n: 2**62 + n,
    "complex numbers": lambda n: torch.eye(2) * 1j * n,
}


@pytest.mark.parametrize("kind", ITEMS)
def test_items_and_batches_keep_their_classes(kind):
    dataset = Made(lambda _, index: ITEMS[kind](index))
    pipeline = ppa.from_torch(DataLoader(dataset, 5))
    for store in (None, ppa.build(pipeline, "store", split="packed")):
        assert_identical(list(ppa.Loader(pipeline, store)), list(DataLoader(dataset, 5)))
        assert_identical(ppa.Dataset(pipeline, store)[3], dataset[3])


def test_a_collate_function_gets_any_item_even_a_rare_odd_one():
    def make(_, index):
        return {"record": Record(index)} | ({"extra": 1} if index == 1 else {})

    original = DataLoader(Made(make, count=100), 4, collate_fn=list)
    assert list(ppa.Loader(ppa.from_torch(original))) == list(original)


def test_items_that_no_worker_can_send_are_made_in_this_process():
    original = DataLoader(Made(lambda _, index: (index, threading.Lock())), 4, collate_fn=list)
    (index, lock), *_ = next(iter(ppa.Loader(ppa.from_torch(original))))
    assert (index, lock.locked()) == (0, False)


@pytest.mark.parametrize("label", [0.75, np.int32(3), True, "cat", torch.ones(2)])
def test_an_image_folders_targets_come_as_they_are(photos, label):
    dataset = ImageFolder(photos, v1.Compose([v1.CenterCrop(8), v1.ToTensor()]))
    dataset.samples = [(path, label) for path, _ in dataset.samples]
    assert_identical(only_batch(ppa.from_torch(dataset))[1], next(iter(DataLoader(dataset, 99)))[1])


def in_place(pair):
    pair[0][0] = 7
    return pair


@pytest.mark.parametrize(
    "rarely",
    [
        lambda pair: (pair[0] + 1, pair[1]),
        lambda pair: (torch.stack(pair).sum(0), pair[1]),
        lambda pair: (np.asarray(pair[0]), pair[1]),
        lambda pair: (pair[0].clone(), pair[1]),
        lambda pair: pair if (pair[0] == pair[1]).all() else pair[::-1],
        lambda pair: pair[::-1],
        lambda pair: (pair[0], pair[0]),
        lambda pair: (torch.zeros(3), pair[1]),
        in_place,
    ],
)
def test_a_rare_item_that_does_more_with_its_transforms_result_is_run_whole(rarely):
    def make(dataset, index):
        pair = dataset.transform(torch.full((3,), index), torch.ones(3))
        return rarely(pair) if index == 21 else pair

    dataset = Made(make, lambda first, second: (2 * first, -second), 100)
    pipeline = ppa.from_torch(original := DataLoader(dataset, 10, collate_fn=list))
    assert pipeline.stages
    with pytest.warns(UserWarning, match="item 21 .* runs whole from here on"):
        assert_identical(list(ppa.Loader(pipeline, on_error="skip")), list(original))
    with pytest.raises(ppa.InputError, match=r"item 21 .*whole=True"):
        ppa.build(pipeline, "store", split="packed")


def skips_a_bad_sample(dataset, index):
    return None if index == 21 else (dataset.transform(torch.tensor(index)), index)


def takes_the_next_sample(dataset, index):
    try:
        return dataset.transform(torch.tensor(index)), index
    except ValueError:
        return dataset[index + 1]


def fails_on_21(value):
    if value == 21:
        raise ValueError("damaged")
    return -value


@pytest.mark.filterwarnings("ignore:.*runs whole from here on")
@pytest.mark.parametrize("make", [skips_a_bad_sample, takes_the_next_sample])
def test_a_datasets_own_handling_of_a_rare_bad_sample_is_kept(make):
    original = DataLoader(Made(make, fails_on_21, 100), 10, collate_fn=list)
    loader = ppa.Loader(pipeline := ppa.from_torch(original))
    assert_identical([*loader, *loader], [*original, *original])
    items = DataLoader(ppa.Dataset(pipeline), 10, collate_fn=list, num_workers=1)
    assert_identical(list(items), list(original))


def test_an_odd_item_that_opening_a_loader_meets_is_kept_too():
    dataset = Made(lambda it, n: None if n == 9 else it.transform(torch.tensor(n)), torch.neg, 20)
    pipeline = ppa.from_torch(original := DataLoader(dataset, 10, collate_fn=list))
    with pytest.warns(UserWarning, match="item 9 .* runs whole from here on"):
        loader = ppa.Loader(pipeline)
    assert_identical(list(loader), list(original))


def test_a_sample_that_the_dataset_fails_on_too_is_an_error_that_names_its_stage():
    dataset = Made(lambda it, n: it.transform(torch.tensor(n)), fails_on_21, 100)
    loader = ppa.Loader(ppa.from_torch(dataset))
    with pytest.raises(ppa.SampleError, match="item 21: fails_on_21 failed"):
        list(loader)
    assert loader.pipeline.stages


GRID, CROP = torch.arange(100).reshape(1, 10, 10), v1.RandomCrop(4)


def with_one_seed(dataset, _):
    torch.manual_seed(seed := random.randrange(2**31))
    mask = CROP(GRID)
    torch.manual_seed(seed)
    return dataset.transform(GRID), mask


def with_one_state(dataset, _):
    with torch.random.fork_rng():
        mask = CROP(GRID)
    return dataset.transform(GRID), mask


@pytest.mark.parametrize("make", [with_one_seed, with_one_state])
def test_a_mask_that_is_cropped_under_the_images_seed_stays_aligned(make):
    images, masks = only_batch(ppa.from_torch(Made(make, CROP)))
    assert torch.equal(images, masks)
    assert len(images.unique(dim=0)) > 1


def test_a_seed_that_the_dataset_or_a_transform_sets_decides_the_later_draws(photos):
    def seed_by_size(image):
        torch.manual_seed(image.width)
        return image

    for dataset in (
        Made(lambda it, n: (torch.manual_seed(n), it.transform(GRID))[1], CROP),
        ImageFolder(photos, v1.Compose([seed_by_size, CROP, v1.PILToTensor()])),
    ):
        original = DataLoader(dataset, 5)
        assert_identical(list(ppa.Loader(ppa.from_torch(original))), list(original))


def test_a_dataset_that_draws_from_another_generator_than_its_transform_is_split():
    dataset = Made(lambda it, _: it.transform(GRID + random.randrange(9)), CROP)
    assert ppa.from_torch(dataset).stages


def test_nothing_is_stored_before_a_transform_that_the_dataset_sets_for_each_item():
    def make(dataset, index):
        dataset.shift.amount = index
        return dataset.transform(torch.zeros(2))

    class Shift:
        amount = 0

        def __call__(self, value):
            return value + self.amount

    dataset = Made(make, v1.Compose([shift := Shift(), torch.neg]))
    dataset.shift = shift
    pipeline = ppa.from_torch(dataset)
    with pytest.raises(ppa.InputError, match="a store would change the result"):
        ppa.build(pipeline, "store", split="packed")
    store = ppa.build(pipeline, "store", split="shift")
    assert only_batch(pipeline, store)[:, 0].tolist() == [-n for n in range(12)]


def test_a_dataset_whose_items_depend_on_those_before_gives_each_once():
    def counting():
        dataset = Made(lambda it, _: next(it.numbers))
        dataset.numbers = iter(range(10**6))
        return DataLoader(dataset, 4)

    loader, original = ppa.Loader(ppa.from_torch(counting())), counting()
    assert_identical([*loader, *loader], [*original, *original])


@pytest.mark.parametrize(
    ("usual", "rare"),
    [
        (1, 0.5),
        (True, 2),
        (np.float32(1), 1 / 3),
        (np.ones(2, np.int32), np.full(2, 0.5, np.float32)),
        (torch.ones(2, dtype=torch.int64), torch.full((2,), 0.5).half()),
    ],
)
def test_a_rare_value_of_another_type_is_promoted_as_in_torch(usual, rare):
    original = DataLoader(Made(lambda _, n: (rare if n == 1 else usual, n), count=100), 50)
    pipeline = ppa.from_torch(original)
    for store in (None, ppa.build(pipeline, "store", split="packed")):
        assert_identical(list(ppa.Loader(pipeline, store)), list(original))


def test_values_of_different_sizes_are_never_padded_unseen():
    pipeline = ppa.from_torch(Made(lambda _, index: (torch.ones(1 + index), index)))
    with pytest.raises(ppa.InputError, match="differs in size"):
        only_batch(pipeline)


def test_a_dataset_whose_batched_read_differs_is_refused():
    class Padding(Made):
        def __getitems__(self, indices):
            return [torch.ones(max(indices)) for _ in indices]

    with pytest.raises(ppa.InputError, match="__getitems__"):
        ppa.from_torch(Padding(lambda _, index: torch.ones(index)))


def test_a_bad_file_among_those_tried_is_left_to_the_loader(tmp_path):
    dataset = ImageFolder(
        write_photos(tmp_path / "a", 9), v1.Compose([v1.CenterCrop(8), v1.ToTensor()])
    )
    with open(dataset.samples[0][0], "wb") as file:
        file.write(b"no image")
    loader = ppa.Loader(ppa.from_torch(dataset), on_error="skip")
    assert (len(next(iter(loader))[1]), list(loader.rejects)) == (9, [dataset.samples[0][0]])


def test_no_item_is_read_in_the_users_process():
    def through_a_thread(dataset, index):
        """As with PyAV: a fork has the decoder, but not its threads."""
        dataset.pool = getattr(dataset, "pool", None) or ThreadPoolExecutor(1)
        return dataset.pool.submit(abs, index).result()

    pipeline = ppa.from_torch(dataset := Made(through_a_thread))
    assert only_batch(pipeline).tolist() == list(range(12))
    assert (hasattr(dataset, "pool"), pipeline.start_method) == (False, None)


@pytest.mark.slow
def test_a_dataset_that_deadlocks_in_a_fork_is_read_here(monkeypatch):
    monkeypatch.setattr(isolation, "ITEM_TIMEOUT_S", 1)
    dataset = Made(lambda dataset, index: dataset.pool.submit(abs, index).result())
    with ThreadPoolExecutor(1) as dataset.pool:
        assert dataset[0] == 0
        pipeline = ppa.from_torch(dataset)
        assert only_batch(pipeline).tolist() == list(range(12))
    assert "as with num_workers=0" in pipeline.origin.summary


def test_workers_never_share_a_datasets_connection():
    def ask(dataset, index):
        dataset.connection.sendall(bytes([index]))
        return dataset.connection.recv(1)[0]

    def echo():
        with contextlib.suppress(OSError):
            while question := server.recv(1):
                server.sendall(question)

    dataset = Made(ask, count=200)
    dataset.connection, server = socket.socketpair()
    with dataset.connection, server:
        threading.Thread(target=echo, daemon=True).start()
        pipeline = ppa.from_torch(DataLoader(dataset, 10))
        assert torch.cat(list(ppa.Loader(pipeline, workers=2))).tolist() == list(range(200))
        dataset.connection.shutdown(socket.SHUT_RDWR)
    assert pipeline.start_method == "inline"
