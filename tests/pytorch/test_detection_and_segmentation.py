"""The bundled recipes, from `init` to a few steps of a real model."""

import itertools

import pytest
import torch
from torch.nn.functional import cross_entropy
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.segmentation.lraspp import LRASPP
from torchvision.ops import MultiScaleRoIAlign

import ppa
from conftest import assert_identical, real
from ppa.progress import Progress
from ppa.sources.demo import folder as demos


def demo_pipeline(name, folder, monkeypatch):
    monkeypatch.setitem(demos.DEMOS, name, demos.DEMOS[name]._replace(files=14))
    return ppa.load(demos.write_demo(name, folder, True, Progress()))


@pytest.mark.parametrize("name", ["segmentation", "detection"])
def test_ranks_take_equal_steps_and_resume_exactly_from_a_store(name, tmp_path, monkeypatch):
    pipeline = demo_pipeline(name, tmp_path, monkeypatch)
    store, seen, steps = ppa.build(pipeline, "store", split="decode_image"), [], set()
    for rank in range(2):
        options = {"batch_size": 3, "rank": rank, "world_size": 2, "with_index": True}
        whole = list(ppa.Loader(pipeline, **options))
        stopped, resumed = (ppa.Loader(pipeline, store, workers=n, **options) for n in (1, 2))
        first = list(itertools.islice(stopped, 1))
        resumed.load_state_dict(stopped.state_dict())
        assert_identical([*first, *resumed], whole)
        seen += [index for batch in whole for index in batch["index"].tolist()]
        steps |= {len(whole), len(resumed)}
    assert (sorted(seen), len(steps)) == (list(range(14)), 1)


def backbone(stride):
    layers = torch.nn.Conv2d(3, 16, stride, stride), torch.nn.GroupNorm(4, 16), torch.nn.ReLU()
    (model := torch.nn.Sequential(*layers)).out_channels = 16
    return model


def assert_it_learns(model, loader, loss_of, epochs):
    optimizer, means = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(epochs):
        losses = []
        for batch in loader:
            optimizer.zero_grad()
            (loss := loss_of(batch)).backward()
            optimizer.step()
            losses.append(loss.item())
        means.append(sum(losses) / len(losses))
    assert means[-1] < 0.8 * means[0]


class TwoScales(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.low, self.high = backbone(8), backbone(16)

    def forward(self, images):
        return {"low": self.low(images), "high": self.high(images)}


@pytest.mark.slow
def test_a_segmentation_model_learns_from_the_loader(tmp_path, monkeypatch):
    torch.manual_seed(0)
    pipeline = demo_pipeline("segmentation", tmp_path, monkeypatch)
    loader = ppa.Loader(pipeline, ppa.build(pipeline, "store", split="decode_mask"), batch_size=4)
    model = LRASPP(TwoScales(), 16, 16, num_classes=8, inter_channels=8)

    def loss_of(batch):
        return cross_entropy(model(batch["image"])["out"], batch["mask"], ignore_index=255)

    assert_it_learns(model, loader, loss_of, epochs=4)


def tiny_rcnn(task, classes):
    def pool(size):
        return MultiScaleRoIAlign(["0"], size, 1)

    options = {
        "min_size": 160,
        "max_size": 256,
        "rpn_anchor_generator": AnchorGenerator(((16, 48, 96),), ((1.0,),)),
        "rpn_post_nms_top_n_train": 20,
        "box_roi_pool": pool(2),
        "box_batch_size_per_image": 8,
    }
    head = torch.nn.Conv2d(16, 256, 1)
    if task == "instance-segmentation":
        options |= {"mask_roi_pool": pool(6), "mask_head": head}
    if task == "keypoints":
        options |= {"keypoint_roi_pool": pool(4), "keypoint_head": torch.nn.Conv2d(16, 512, 1)}
    kinds = {"instance-segmentation": detection.MaskRCNN, "keypoints": detection.KeypointRCNN}
    return kinds.get(task, detection.FasterRCNN)(backbone(16), classes, **options)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["detection", "instance-segmentation", "keypoints"])
def test_a_detection_model_learns_from_the_loader(task, tmp_path, monkeypatch):
    torch.manual_seed(0)
    if task == "keypoints":
        data = real("coco")
    else:
        data = demo_pipeline("detection", tmp_path, monkeypatch).source.path
    ppa.init(data, "spec.yaml", task=task)
    pipeline = ppa.load("spec.yaml")
    loader = ppa.Loader(pipeline, ppa.build(pipeline, "store", split="decode_image"), batch_size=4)
    model = tiny_rcnn(task, len(loader.classes))

    def loss_of(batch):
        return sum(model(batch["image"], batch["targets"]).values())

    assert_it_learns(model, loader, loss_of, epochs=4)
