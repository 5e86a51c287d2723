import dataclasses

import numpy as np
import pytest

import ppa
from conftest import STAGES, encoded, ok, only_batch, pipeline_on, pixels, same
from ppa.engine import compile
from ppa.engine.compile import compile_plan
from ppa.engine.explain import explain_plan

CROP = [{"resize": {"size": 40}}, {"random_crop": {"size": 32}}, "random_flip"]


def plan_of(pipeline):
    lines = explain_plan(compile_plan(pipeline, pipeline.start, output={}), pipeline)
    return [(" ".join(line.stages), line.runs) for line in lines]


def unfused_batch(pipeline, monkeypatch):
    monkeypatch.setattr(compile, "fusion_obstacle", lambda step: "this test forbids it")
    return only_batch(pipeline, workers=0)


def invert(image):
    return 255 - image


def test_ops_are_fused_before_and_after_a_users_function(photos, monkeypatch):
    after = [{"center_crop": {"size": 20}}, "normalize"]
    pipeline = pipeline_on(
        photos, ["decode_image", *CROP, ppa.Python(invert, returns="rgb"), *after]
    )
    assert plan_of(pipeline) == [
        ("decode_image", "alone"),
        ("resize random_crop random_flip", "fused"),
        ("invert", "Python"),
        ("center_crop normalize", "fused"),
    ]
    assert same(only_batch(pipeline), unfused_batch(pipeline, monkeypatch))


@pytest.mark.parametrize("order", [["left", "right"], ["right", "left"]])
def test_fusion_does_not_depend_on_the_order_of_fields_or_of_their_stages(
    order, tmp_path, monkeypatch
):
    for number in range(6):
        (tmp_path / f"{number}.jpg").write_bytes(encoded(pixels(number, 50, 60)))
    rows = [f"{number}.jpg,{5 - number}.jpg,{number}" for number in range(6)]
    (tmp_path / "pairs.csv").write_text("\n".join(["left,right,depth", *rows]))
    source = ppa.Table(path="pairs.csv", field="left", extras=["right", "depth"], paths=order)
    ops = [("decode_image", {}), ("resize", {"size": [30, 20]}), ("normalize", {})]
    stages = [
        {op: {**options, "field": field, "name": f"{op}_{field}"}}
        for op, options in ops
        for field in order
    ]
    pipeline = ppa.Pipeline(source=source, stages=[*stages, ppa.Python(float, field="depth")])
    fused = {names for names, runs in plan_of(pipeline) if runs == "fused"}
    assert fused == {"resize_left normalize_left", "resize_right normalize_right"}
    batch = only_batch(pipeline)
    assert same(batch["left"], batch["right"].flip(0))
    assert same(batch, unfused_batch(pipeline, monkeypatch))


def test_a_function_on_the_label_leaves_the_image_its_way_from_shard_to_kernel(photos, store):
    pipeline = pipeline_on(photos, [*STAGES, ppa.Python(lambda label: label + 10, field="label")])
    assert compile_plan(pipeline, 2, output={}).direct_fields == ("image",)
    expected = only_batch(pipeline_on(photos))
    for verify in (True, False):
        batch = only_batch(pipeline, store, verify=verify)
        assert same(batch, {"image": expected["image"], "label": expected["label"] + 10})


def test_a_function_can_not_put_another_type_into_an_image_that_a_kernel_reads(photos):
    swap = ppa.Python(lambda label: {"image": np.zeros(3), "label": label}, fields=["label"])
    with pytest.raises(ppa.SampleError, match="it needs 8-bit pixels"):
        only_batch(pipeline_on(photos, ["decode_image", swap, *CROP]))


def test_a_plan_and_a_pipeline_are_frozen(pipeline):
    for value, name in ((pipeline, "stages"), (compile_plan(pipeline, 0), "steps")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, name, ())
    assert dataclasses.replace(pipeline, stages=pipeline.stages[:1]).to_dict()["stages"] == [
        {"decode_image": {"name": "decode_image"}}
    ]


def test_check_prints_what_is_fused_and_why_the_rest_is_not(photos, tmp_path):
    (tmp_path / "spec.yaml").write_text(
        f"source: {{path: {photos}}}\n"
        "stages: [decode_image, resize: {size: 40, interpolation: bicubic},\n"
        "  normalize, random_crop: {size: 32, padding: 2}, random_flip]\n"
    )
    printed = " ".join(ok("check", "spec.yaml").split())
    assert "resize, normalize fused one kernel makes each image" in printed
    assert "random_crop alone it pads floats" in printed
    assert "random_flip fused one kernel writes image into the batch" in printed
