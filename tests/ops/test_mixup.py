from collections import Counter
from unittest import mock

import numpy as np
import pytest
import scipy.stats
import torch
from timm.data import mixup
from torchvision.transforms import v2

import ppa
from conftest import STAGES, only_batch, pipeline_on, same


def mixing(photos, *before, **options):
    return pipeline_on(photos, [*STAGES, *before, {"mixup": {"classes": 3, **options}}])


def weight_of(mixed, plain):
    """Read from a sample whose neighbour is of another class."""
    slot = int((plain["label"] != plain["label"].roll(1)).nonzero()[0])
    return float(mixed["label"][slot, plain["label"][slot]])


def test_for_one_weight_the_batch_is_torchvisions(pipeline, photos):
    plain, mixed = only_batch(pipeline), only_batch(mixing(photos))
    theirs, weight = v2.MixUp(num_classes=3), weight_of(mixed, plain)
    with mock.patch.object(theirs._dist, "sample", return_value=torch.tensor(weight)):
        images, labels = theirs(plain["image"], plain["label"])
    assert 0 < weight < 1
    torch.testing.assert_close(mixed, {"image": images, "label": labels})


def test_the_weights_follow_the_beta_distribution(pipeline, photos, store):
    loaders = (ppa.Loader(it, store, batch_size=8) for it in (mixing(photos, alpha=0.3), pipeline))
    mixed, plain = ([batch for _ in range(60) for batch in loader] for loader in loaders)
    weights = list(map(weight_of, mixed, plain))
    assert scipy.stats.kstest(weights, scipy.stats.beta(0.3, 0.3).cdf).pvalue > 0.001
    assert scipy.stats.kstest(weights, "uniform").pvalue < 0.001


def test_splits_workers_and_resuming_change_no_bit(photos, store):
    pipeline = mixing(photos)
    expected = list(ppa.Loader(pipeline, batch_size=5, workers=1))
    assert same(list(ppa.Loader(pipeline, store, batch_size=5, executor="processes")), expected)
    first, second = (ppa.Loader(pipeline, store, batch_size=5) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert same(list(second), expected[1:])


def test_a_filter_gives_the_same_mixed_batches_online_and_offline(photos):
    keep = ppa.Python(lambda data: len(data) % 3 > 0, kind="filter", name="keep")
    pipeline = pipeline_on(photos, [keep, *STAGES, ppa.MixUp(classes=3)])
    stores = None, ppa.build(pipeline, "store", split="keep")
    assert same(*(list(ppa.Loader(pipeline, it, batch_size=4)) for it in stores))


def test_other_formats_hold_the_mixed_values(photos):
    expected = only_batch(mixing(photos))
    batch = only_batch(mixing(photos), dtype="float16", channels_last=True)
    assert same(batch, {"image": expected["image"].half(), "label": expected["label"]})
    assert batch["image"].is_contiguous(memory_format=torch.channels_last)
    with pytest.raises(ppa.InputError, match="batch stage"):
        only_batch(mixing(photos), dtype="uint8")


def test_what_can_not_be_mixed_is_refused(photos):
    with pytest.raises(ppa.SpecError, match="Put normalize before it"):
        pipeline_on(photos, ["decode_image", ppa.MixUp(classes=3)])
    with pytest.raises(ppa.SpecError, match="random_flip works on single samples"):
        pipeline_on(photos, [*STAGES[:-1], ppa.MixUp(classes=3), "random_flip"])
    with pytest.raises(ppa.InputError, match="there is a label 2, but classes is 2"):
        ppa.check(mixing(photos, classes=2))
    with pytest.raises(ppa.InputError, match="differ in size"):
        only_batch(pipeline_on(photos, ["decode_image", "normalize", ppa.MixUp(classes=3)]))
    with pytest.raises(ppa.InputError, match=r"Use ppa\.Loader"):
        ppa.Dataset(mixing(photos))


def test_a_batch_of_one_is_left_as_it_is():
    batch = {"image": np.full((1, 3, 2, 2), 0.5, np.float32), "label": np.array([1])}
    made = ppa.MixUp(classes=2, field="image").apply(batch, np.random.default_rng(0))
    assert np.allclose(made["label"], [[0, 1]])
    assert np.allclose(batch["image"], 0.5)


def mixed_by(op, seed, height=20, width=30):
    """Each image is flat, and has its label's value."""
    labels = np.array([0, 1, 2, 3])
    images = np.tile(labels.astype("f4")[:, None, None, None], (1, 3, height, width))
    op = op.model_copy(update={"field": "image"})
    return op.apply({"image": images, "label": labels}, np.random.default_rng(seed))


def box_of(image):
    """The share of a mixed first image that was pasted in, and where its top and left are."""
    rows, columns = np.nonzero(image[0])
    return len(rows) / image[0].size, rows.min(initial=99), columns.min(initial=99)


def test_cutmix_boxes_have_torchvisions_distribution():
    torch.manual_seed(0)
    original, plain = v2.CutMix(alpha=0.7, num_classes=4), mixed_by(ppa.CutMix(classes=4, p=0), 0)
    images = torch.from_numpy(plain["image"])
    theirs = [box_of(original(images, torch.arange(4))[0][0].numpy()) for _ in range(1500)]
    ours = [box_of(mixed_by(ppa.CutMix(classes=4, alpha=0.7), n)["image"][0]) for n in range(1500)]
    assert scipy.stats.ks_2samp(ours, theirs).pvalue.min() > 1e-3


def test_soft_labels_are_the_shares_of_the_pixels_with_timms_smoothing():
    kinds = []
    for seed in range(600):
        op = ppa.MixUp(classes=4, cutmix_alpha=1, switch_p=0.25, p=0.8, smoothing=0.1)
        batch = mixed_by(op, seed, 71, 33)
        own = 1 - float(batch["image"][0].mean()) / 3
        one_hot = [mixup.one_hot(torch.arange(4).roll(n), 4, 0.925, 0.025) for n in (0, 1)]
        assert batch["label"] == pytest.approx(
            (own * one_hot[0] + (1 - own) * one_hot[1]).numpy(), abs=1e-5
        )
        kinds.append(
            "neither" if own == 1 else "cutmix" if batch["image"][0].std() > 1e-4 else "mixup"
        )
    assert Counter(kinds) == pytest.approx({"neither": 120, "cutmix": 120, "mixup": 360}, abs=35)
