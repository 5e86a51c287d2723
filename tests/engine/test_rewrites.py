"""Exact rewrites keep the bits. Inexact ones are asked for, measured, recorded and loadable."""

import io
import json
import math
import shlex

import numpy as np
import pytest
from PIL import Image

import ppa
from conftest import STAGES, encoded, only_batch, pipeline_on, pixels, run_ppa, same
from planted import plant
from ppa.engine.reorder import reorder_stages
from ppa.engine.rewrites import promising_rewrites
from ppa.ops import lossy
from ppa.pipeline.splits import splits_of
from ppa.results.records import SplitRecord

CROP, FLIP = {"random_crop": {"size": 32}}, "random_flip"
RECIPE = ["decode_image", {"random_resized_crop": {"size": 28}}, FLIP, "normalize"]
GREY = ["decode_image", {"resize": {"size": 40}}, CROP, {"grayscale": {"channels": 3}}, "normalize"]


@pytest.fixture(scope="module")
def smooth(tmp_path_factory):
    """Unlike noise, they can be shrunk and compressed."""
    folder = tmp_path_factory.mktemp("smooth")
    for number in range(12):
        picture = Image.fromarray(pixels(number, 4, 5)).resize((200 + 9 * number, 170), 3)
        (folder / f"{number}.jpg").write_bytes(encoded(picture, quality=95))
    return folder


def psnr(got, exact):
    error = (got.double() - exact).square().mean().sqrt()
    return 20 * math.log10((exact.max() - exact.min()) / error)


@pytest.mark.parametrize(
    ("stages", "order"),
    [
        (["normalize", CROP, FLIP], "random_crop random_flip normalize"),
        (["grayscale", "normalize", CROP], "random_crop grayscale normalize"),
        ([{"color_jitter": {"hue": 0.1}}, CROP], "random_crop color_jitter"),
        ([{"color_jitter": {"contrast": 0.1}}, CROP], "color_jitter random_crop"),
        (["normalize", {"random_crop": {"size": 9, "padding": 1}}], "normalize random_crop"),
        (["normalize", {"center_crop": {"size": 9}}], "normalize center_crop"),
        (
            [{"resize": {"size": 9}}, "normalize", {"center_crop": {"size": 9}}],
            "resize center_crop normalize",
        ),
    ],
)
def test_stages_are_reordered_only_where_the_bits_stay(photos, stages, order):
    moved, _ = reorder_stages(pipeline_on(photos, ["decode_image", *stages]))
    assert [stage.name for stage in moved.stages[1:]] == order.split()


def test_no_stage_moves_across_the_split(pipeline):
    assert reorder_stages(pipeline, 3)[1] == reorder_stages(pipeline, 0, 3)[1] == []


def test_a_reordered_pipeline_gives_the_bits_of_its_stages_in_the_order_written(photos):
    stages = ["decode_image", {"color_jitter": {"hue": 0.2}}, "normalize", CROP, FLIP]
    pipeline = pipeline_on(photos, [*stages, lambda image: image])
    apart = pipeline_on(photos, [*stages[:2], np.copy, stages[2], np.array, *stages[3:]])
    assert len(reorder_stages(pipeline)[1]) == 3
    assert not reorder_stages(apart)[1]
    assert same(only_batch(pipeline), only_batch(apart))


def test_check_shows_the_exact_rewrites(pipeline, tmp_path):
    (tmp_path / "s.yaml").write_text(json.dumps(pipeline.to_dict()))
    assert "normalize runs after random_crop and random_flip" in run_ppa("check", "s.yaml").stdout


@pytest.mark.parametrize(
    ("stages", "split", "rewrites", "least_db", "shrinks"),
    [
        (RECIPE, "decode_image", "cap64", 28, 5),
        (RECIPE, "decode_image", "jpeg90", 35, 10),
        (RECIPE, "decode_image", "jpeg90+cap64", 28, 20),
        (RECIPE, "decode_image", "scale64", 28, 3),
        (RECIPE, "packed", "scale64", 28, 1),
        (STAGES, "none", "scale40", 25, 1),
        (STAGES, "resize", "jpeg95", 28, 2),
        (STAGES, "normalize", "float16", 65, 1.8),
        (GREY, "resize", "grey", 45, 2.3),
        (GREY, "decode_image", "grey+jpeg95", 40, 10),
    ],
)
def test_an_inexact_store_is_near_the_exact_one_and_smaller(
    smooth, stages, split, rewrites, least_db, shrinks
):
    pipeline = pipeline_on(smooth, stages)
    exact = ppa.build(pipeline, "exact", split=split)
    store = ppa.build(pipeline, "store", split=split, rewrites=rewrites)
    got, wanted = only_batch(pipeline, "store"), only_batch(pipeline, exact)
    assert got.keys() == wanted.keys()
    assert (got["image"].shape, got["image"].dtype) == (
        wanted["image"].shape,
        wanted["image"].dtype,
    )
    assert least_db < psnr(got["image"], wanted["image"]) < 100
    assert exact.bytes_total / store.bytes_total >= shrinks * 0.99
    assert set(store.manifest.strategy["rewrites"].split("+")) == set(rewrites.split("+"))
    assert same(only_batch(pipeline, store, executor="processes"), got)
    assert np.array_equal(ppa.Dataset(pipeline, store)[3]["image"], got["image"][3])
    assert ppa.verify(store, pipeline).ok


def test_an_inexact_store_is_repaired_as_it_was_and_never_taken_for_another(smooth):
    pipeline = pipeline_on(smooth, RECIPE)
    store = ppa.build(pipeline, "store", split="decode_image", rewrites="cap64+jpeg80")
    before = only_batch(pipeline, store)
    (store.path / store.manifest.shards[0].name).unlink()
    assert ppa.verify("store", repair=True).rebuilt == 12
    assert same(only_batch(pipeline, "store"), before)
    for other in (None, "cap64+jpeg81"):
        with pytest.raises(ppa.StoreError, match="another strategy"):
            ppa.build(pipeline, "store", split="decode_image", rewrites=other)
    with pytest.raises(ppa.StoreError, match=r"stale.*random resized crop"):
        ppa.Loader(pipeline_on(smooth, STAGES), "store")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "resize", "rewrites": "jpeg101"}, "is not a rewrite"),
        ({"split": "resize", "rewrites": "jpeg"}, "is not a rewrite"),
        ({"split": "resize", "rewrites": "jpeg9+jpeg8"}, "comes twice"),
        ({"split": "resize", "rewrites": "cap64"}, "a random resized crop next"),
        ({"split": "resize", "rewrites": "float16"}, "needs floats"),
        ({"split": "resize", "rewrites": "grey"}, "and then grayscale"),
        ({"split": "packed", "rewrites": "jpeg90"}, "8-bit pixels at the split"),
        ({"split": "packed=0.5,resize=0.5", "rewrites": "jpeg90"}, "not to a mix"),
        ({"rewrites": "jpeg90"}, "Give `split` too"),
    ],
)
def test_a_rewrite_that_does_not_fit_is_refused_before_anything_is_written(
    pipeline, tmp_path, options, message
):
    with pytest.raises(ppa.InputError, match=message):
        ppa.build(pipeline, "store", **options)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(("side", "scale"), [(21, 8), (22, 4), (43, 2), (86, 1)])
def test_scaled_decoding_is_pillows_draft(smooth, side, scale):
    data = (smooth / "1.jpg").read_bytes()
    picture = Image.open(io.BytesIO(data))
    picture.draft("RGB", (209 // scale, 170 // scale))
    assert np.array_equal(lossy.ScaledDecode(side=side).apply(data, ()), picture)


def test_float16_gives_back_every_half_and_refuses_what_it_can_not_hold():
    halves = np.arange(2**16 - 3, dtype=np.uint16).view(np.float16)
    widened = lossy.FromFloat16(dtype="float32").apply(halves, ())
    assert np.array_equal(widened, halves.astype(np.float32), equal_nan=True)
    with pytest.raises(ppa.Error, match="65,504"):
        lossy.ToFloat16().apply(np.array([1e5], np.float32), ())


def test_each_rewrite_is_proposed_where_it_has_most_to_gain(photos):
    def proposed(stages):
        pipeline = pipeline_on(photos, stages)
        eligible = [split for split in splits_of(pipeline) if not split.objection]
        return [
            f"{split.name}/{rewrites}" for split, rewrites in promising_rewrites(pipeline, eligible)
        ]

    assert proposed(STAGES) == ["none/scale40", "resize/jpeg90", "normalize/float16"]
    assert proposed(GREY) == ["none/scale40", "resize/grey", "resize/jpeg90"]
    stored = ["cap48", "cap32", "jpeg90", "cap32+jpeg90"]
    assert proposed(RECIPE) == ["none/scale32", *(f"decode_image/{it}" for it in stored)]


@pytest.mark.slow
def test_a_profile_lists_each_rewrite_with_its_true_distance_and_the_advice_builds(
    smooth, tmp_path
):
    pipeline = pipeline_on(smooth, RECIPE)
    (tmp_path / "s.yaml").write_text(json.dumps(pipeline.to_dict()))
    quick = ["profile", "s.yaml", "--budget", "5s", "--splits", "decode_image", "--batch-size", "4"]
    exact = run_ppa(*quick).stdout
    assert "--allow-lossy" in exact
    assert "PSNR" not in exact
    assert "PSNR" in run_ppa(*quick, "--rewrites", "cap32,jpeg60+cap32", "--verbose").stdout

    advice = ppa.recommend(disk="1MB/s")
    assert advice.best.rewrites == "cap32+jpeg60"
    assert ppa.recommend(disk="1MB/s", exact=True).best.rewrites == ""
    timed = ppa.sql("SELECT DISTINCT rewrites FROM strategies")["rewrites"].to_pylist()
    assert sorted(timed) == ["", "cap32", "cap32+jpeg60"]

    said = run_ppa("recommend", "--disk", "1MB/s").stdout
    (command,) = (line for line in said.splitlines() if "ppa build" in line)
    assert "made inexact by cap32+jpeg60" in run_ppa(*shlex.split(command)[1:]).stdout
    got, wanted = only_batch(pipeline, "store")["image"], only_batch(pipeline)["image"]
    assert advice.best.psnr_db == pytest.approx(psnr(got, wanted), abs=0.01)
    worst = (got - wanted).abs().max() / (wanted.max() - wanted.min())
    assert advice.best.worst_error == pytest.approx(worst.item(), abs=1e-5)


def test_exactness_is_given_up_only_for_a_sure_gain(tmp_path):
    sizes = (25_000, 25_000, 0, 0, 0, 2500)
    record = SplitRecord(
        "resize", "none", 3, 2, True, None, *sizes, online_us=95, rewrites="jpeg90"
    )
    run = plant(tmp_path / "a.duckdb", more=[record])
    assert ppa.recommend(run).best.rewrites == ""
    assert ppa.recommend(run, disk="50MB/s").best.rewrites == "jpeg90"
    assert ppa.recommend(run, disk="50MB/s", target=300).best.rewrites == ""
