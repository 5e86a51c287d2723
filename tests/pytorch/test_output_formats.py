"""Images in other dtypes and layouts."""

import pytest
import torch
from torchvision import datasets, transforms

import ppa
from conftest import STAGES, only_batch, pipeline_on

NORMALIZE = STAGES[2]
PIPELINES = {
    "cropped": STAGES,
    "recipe": [
        "decode_image",
        {"random_resized_crop": {"size": [21, 37]}},
        "random_flip",
        NORMALIZE,
    ],
    "narrow": ["decode_image", {"resize": {"size": [9, 5]}}, NORMALIZE],
    "grey": [
        "decode_image",
        "grayscale",
        {"random_crop": {"size": 19}},
        "random_flip",
        "normalize",
    ],
    "padded": ["decode_image", {"center_crop": {"size": 64}}, NORMALIZE],
}


def check(got, plain, dtype, channels_last):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    assert got.dtype == dtype
    assert got.is_contiguous(memory_format=layout)
    assert torch.equal(got, plain.to(dtype))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", PIPELINES)
def test_every_format_holds_the_float32_images_rounded(photos, name, channels_last):
    pipeline = pipeline_on(photos, PIPELINES[name])
    plain = only_batch(pipeline)["image"]
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for where in ("cpu", "device"):
            options = {"dtype": dtype, "channels_last": channels_last, "normalize_on": where}
            check(only_batch(pipeline, **options)["image"], plain, dtype, channels_last)
    stages = [stage for stage in pipeline.stages if not isinstance(stage, ppa.Normalize)]
    levels = only_batch(pipeline_on(photos, stages))["image"].permute(0, 3, 1, 2)
    got = only_batch(pipeline, dtype="uint8", channels_last=channels_last)["image"]
    check(got, levels, torch.uint8, channels_last)


@pytest.mark.parametrize("executor", ["threads", "processes"])
@pytest.mark.parametrize("split", ["resize", "normalize", "packed=0.5,normalize=0.5"])
def test_a_format_does_not_depend_on_the_store_or_the_executor(pipeline, split, executor):
    store = ppa.build(pipeline, "store", split=split)
    got = only_batch(pipeline, store, dtype="float16", channels_last=True, executor=executor)
    check(got["image"], only_batch(pipeline)["image"], torch.float16, True)
    assert got["label"].dtype == torch.int64


def test_a_torch_dataset_keeps_its_structure(photos):
    steps = [transforms.Resize(40), transforms.CenterCrop(32), transforms.ToTensor()]
    pipeline = ppa.from_torch(datasets.ImageFolder(photos, transforms.Compose(steps)))
    plain, labels = only_batch(pipeline)
    options = {"dtype": torch.float16, "channels_last": True, "normalize_on": "device"}
    images, got, index = only_batch(pipeline, with_index=True, **options)
    check(images, plain, torch.float16, True)
    assert (got.tolist(), index.tolist()) == (labels.tolist(), list(range(24)))


def test_bytes_are_refused_where_they_can_not_be_had(pipeline, photos):
    floats = ppa.build(pipeline, "store", split="normalize")
    padded = pipeline_on(photos, ["decode_image", NORMALIZE, {"center_crop": {"size": 64}}])
    for given in [(pipeline, floats), (padded,)]:
        for options in ({"dtype": torch.uint8}, {"normalize_on": "device"}):
            with pytest.raises(ppa.InputError, match="Split before normalize"):
                ppa.Loader(*given, **options)
    with pytest.raises(ppa.InputError, match="float16"):
        ppa.Loader(pipeline, dtype=torch.float64)
