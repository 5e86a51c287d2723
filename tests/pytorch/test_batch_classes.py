"""With `device`, `dtype` and `channels_last`, a batch keeps its classes and its other tensors."""

import collections
import contextlib
import dataclasses
import random
import types
import warnings
from typing import NamedTuple

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils.data import DataLoader
from torchvision import tv_tensors

import ppa
from ppa.pytorch import device_transfer
from ppa.pytorch.batch_tensors import BatchTensors, dense_parts, to_device
from ppa.pytorch.image_format import ImageConverter

META, CPU = torch.device("meta"), torch.device("cpu")


class Plain:
    def __init__(self, a, b):
        self.a, self.b = a, b


class Slotted:
    __slots__ = ("__b", "a", "unset")

    def __init__(self, a, b):
        self.a, self.__b = a, b

    b = property(lambda self: self.__b)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    a: object
    b: object


class Pair(NamedTuple):
    a: object
    b: object


class Delegating:
    """`copy.copy` recurses without end on this usual way to offer keys as attributes."""

    def __init__(self, a, b):
        self.values = {"a": a, "b": b}

    def __getattr__(self, name):
        return self.values[name]


class Fixed(dict):
    def __init__(self, a, b):
        super().__init__(a=a, b=b)

    def __setitem__(self, key, value):
        raise TypeError("read-only")


class Listed(list):
    def __init__(self, a, b):
        super().__init__([a, b])


def attributes(it):
    return it.a, it.b


def keys(it):
    return it["a"], it["b"]


HOLDERS = [
    *((kind, attributes) for kind in (Plain, Slotted, Frozen, Pair, Delegating)),
    (lambda a, b: types.SimpleNamespace(a=a, b=b), attributes),
    (Fixed, keys),
    (lambda a, b: collections.OrderedDict(b=b, a=a), keys),
    (lambda a, b: collections.defaultdict(list, a=a, b=b), keys),
    (lambda a, b: collections.UserDict(a=a, b=b), keys),
    (lambda a, b: types.MappingProxyType({"a": a, "b": b}), keys),
    (Listed, tuple),
    (lambda a, b: collections.deque([a, b], 2), tuple),
    (lambda a, b: torch.return_types.max((a, b)), tuple),
    (lambda a, b: (a, b), tuple),
]


def nested_batch(draws, depth):
    """A random batch, and a function that checks its copy on the meta device."""
    if depth == 0 or draws.random() < 0.2:
        leaf = draws.choice([torch.ones(draws.randint(1, 5)), torch.ones(2, 2), "text", 3, None])

        def check_leaf(got):
            if isinstance(leaf, torch.Tensor):
                assert (got.device, got.shape) == (META, leaf.shape)
            else:
                assert got is leaf

        return leaf, check_leaf
    make, parts = draws.choice(HOLDERS)
    (a, check_a), (b, check_b) = nested_batch(draws, depth - 1), nested_batch(draws, depth - 1)
    batch = make(a, b)

    def check(got):
        assert type(got) is type(batch)
        assert [id(it) for it in parts(batch)] == [id(a), id(b)]  # the original is as it was
        check_a(parts(got)[0])
        check_b(parts(got)[1])

    return batch, check


def test_any_nesting_of_classes_is_moved_whole_and_kept():
    for seed in range(300):
        batch, check = nested_batch(random.Random(seed), 4)
        check(to_device(batch, META))


def test_containers_keep_their_settings_and_their_cycles():
    ordered = collections.OrderedDict(a=torch.ones(1), b=torch.ones(1))
    ordered.move_to_end("a")
    parent = Plain(collections.defaultdict(list, x=torch.ones(1)), ordered)
    parent.child = Plain(parent, collections.deque([torch.ones(1)], 3))
    got = to_device(parent, META)
    assert (got.a.default_factory, list(got.b), got.child.b.maxlen) == (list, ["b", "a"], 3)
    assert got.child.a is got


def loaded(collate, **options):
    pipeline = ppa.from_torch(DataLoader(range(4), batch_size=4, collate_fn=collate))
    return next(iter(ppa.Loader(pipeline, batch_size=4, workers=1, **options)))


class Tokens:
    """Its lengths must stay on the CPU, and it moves in place."""

    def __init__(self):
        self.ids, self.lengths = torch.ones(4, 3), torch.tensor([3, 2, 2, 1])

    def to(self, device):
        self.ids = self.ids.to(device)


def test_torchs_own_kinds_of_batch_arrive_as_themselves():
    def collate(_):
        boxes = tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="XYWH", canvas_size=(8, 9))
        packed = pack_sequence([torch.ones(1), torch.ones(3)], enforce_sorted=False)
        ragged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
        return Plain([boxes, packed, torch.eye(3).to_sparse(), ragged], Tokens())

    batch = loaded(collate, device="meta")
    boxes, packed, sparse, ragged = batch.a
    assert (boxes.device, boxes.format.name, boxes.canvas_size) == (META, "XYWH", (8, 9))
    assert type(packed) is PackedSequence
    assert [it.device for it in packed] == [META, CPU, META, META]
    assert (sparse.device, sparse.layout) == (META, torch.sparse_coo)
    assert (ragged.device, ragged.is_nested) == (META, True)
    assert (batch.b.ids.device, batch.b.lengths.tolist()) == (META, [3, 2, 2, 1])


def test_a_batch_encoding_stays_one():
    base = pytest.importorskip("transformers.tokenization_utils_base")
    given = base.BatchEncoding({"ids": torch.ones(2), "spans": [torch.ones(1)]}, n_sequences=2)
    got = to_device(given, META)
    assert (type(got), got.n_sequences) == (base.BatchEncoding, 2)
    assert (got.ids.device, got["spans"][0].device) == (META, META)


@pytest.mark.filterwarnings("ignore:.*(beta|prototype)")
def test_the_memory_of_sparse_and_nested_tensors_is_found():
    eye, rows = torch.eye(3), [torch.ones(2), torch.ones(3)]
    nested = [torch.nested.nested_tensor(rows, layout=it) for it in (torch.jagged, torch.strided)]
    for tensor in [eye, eye.to_sparse(), eye.to_sparse_csr(), eye.to_sparse_csc(), *nested]:
        parts = dense_parts(tensor)
        assert all(it.layout == torch.strided and not it.is_nested for it in parts)
        values = tensor if tensor is eye else tensor.values()
        assert values.data_ptr() in [it.data_ptr() for it in parts]


def halved(batch, image_fields=None):
    return ImageConverter("float16", True, None, CPU, image_fields).converted(batch)


def changed(batch, image_fields=None):
    found = BatchTensors(halved(batch, image_fields)).found
    return [".".join(map(str, path)) for path, it in found if it.dtype == torch.float16]


def floats(*shape):
    return torch.rand(2, *shape, 4, 5)


@pytest.mark.parametrize(
    ("batch", "images"),
    [
        ((floats(3), floats(2)), ["0"]),
        ((floats(3), floats(1)), ["0"]),
        (([floats(3), floats(3)], torch.ones(2)), ["0.0", "0.1"]),
        ({"target": floats(3), "image": floats(3), "image_mask": floats(1)}, ["image"]),
        ({"img1": floats(3), "img2": floats(3), "flow": floats(2)}, ["img1", "img2"]),
        ({"pixel_values": floats(13), "crop_boxes": floats()}, ["pixel_values"]),
        ((tv_tensors.Mask(floats(3)), tv_tensors.Image(floats(3))), ["1"]),
        (Plain(floats(3, 6), floats(2, 6)), ["a"]),
        (((floats(3)[0], floats(3)[1]), ({"boxes": torch.ones(1, 4)},)), ["0.0", "0.1"]),
    ],
)
def test_only_images_change_their_dtype(batch, images):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert changed(batch) == images


def test_images_of_any_number_of_axes_keep_their_values_and_classes():
    given = Frozen([tv_tensors.Image(floats(3)[0]), tv_tensors.Video(floats(3, 6))], floats(2))
    got = halved(given)
    assert got.b is given.b
    for image, original in zip(got.a, given.a, strict=True):
        assert type(image) is type(original)
        assert torch.equal(image, original.half())
    assert got.a[0].stride() == (1, 15, 3)
    assert got.a[1].is_contiguous(memory_format=torch.channels_last_3d)


def test_a_loaders_videos_get_the_dtype_and_its_flow_fields_do_not():
    video, flow = loaded(lambda _: (floats(3, 6), floats(2, 6)), dtype="bfloat16")
    assert (video.dtype, flow.dtype) == (torch.bfloat16, torch.float32)


def test_what_may_be_a_target_is_left_until_it_is_named():
    same = floats(3)
    with pytest.warns(UserWarning, match=r'batch\[1\].*image_fields=\["0", "1"\]'):
        assert changed((same, same)) == ["0"]
    assert changed((same, same), [0, 1]) == ["0", "1"]
    with pytest.raises(ppa.InputError, match='Did you mean "left"'):
        changed({"left": same}, "lift")


@pytest.mark.parametrize(
    "batch",
    [(torch.ones(2, 7), floats(3)), (floats(2), torch.ones(2)), (floats(3).byte(), floats(2))],
)
def test_a_dtype_that_nothing_can_take_is_refused(batch):
    with pytest.raises(ppa.InputError, match="dtype"):
        halved(batch)


def test_the_loader_works_under_another_default_device(pipeline, store, monkeypatch):
    expected = next(iter(ppa.Loader(pipeline, store)))
    empty = torch.empty
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    with torch.device("meta"):
        got = next(iter(ppa.Loader(pipeline, store, normalize_on="device", channels_last=True)))
        monkeypatch.setattr(torch, "empty", lambda *a, pin_memory, **k: empty(*a, **k))
        assert device_transfer.host_allocator(torch.device("cuda", 1))(16).nbytes == 16
    assert torch.equal(got["image"], expected["image"])


def test_copying_to_a_second_gpu_opens_no_context_on_the_first(monkeypatch):
    """torch's own `stream` and `device` managers, on a stand-in for the driver."""
    driver = types.SimpleNamespace(current=0, contexts=set())

    def exchange(index, opens):
        previous, driver.current = driver.current, index
        driver.contexts |= {index} if opens else set()
        return previous

    def stream_on(device=None):
        event = types.SimpleNamespace(query=lambda: True, synchronize=lambda: None)
        return types.SimpleNamespace(
            device=device or torch.device("cuda", driver.current),
            record_event=lambda: event,
            wait_event=lambda _: None,
            synchronize=lambda: None,
        )

    monkeypatch.setattr(torch.cuda, "_exchange_device", lambda index: exchange(index, True))
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", lambda index: exchange(index, False))
    monkeypatch.setattr(torch.cuda, "set_stream", lambda it: exchange(it.device.index, True))
    monkeypatch.setattr(torch.cuda, "current_stream", stream_on)
    monkeypatch.setattr(torch.cuda, "_get_device_index", lambda it, *_, **__: it.index if it else 0)
    monkeypatch.setattr(device_transfer, "_copy_stream", stream_on)
    assert list(device_transfer.move_batches("abc", torch.device("cuda", 1))) == list("abc")
    assert (driver.contexts, driver.current) == ({1}, 0)
