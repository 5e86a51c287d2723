import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.v2 import functional

import ppa
from conftest import only_batch
from ppa.engine.compile import compile_plan
from ppa.engine.stage_profile import StageTimer
from ppa.engine.steps import CpuTimes
from ppa.pipeline.video import preview_frames
from ppa.reporting.contact_sheet import sheet_cells
from ppa.sources.dispatch import list_source
from videos import CLIP, VIDEO_STAGES, sequential, video_pipeline, write_videos

NORMALIZE = VIDEO_STAGES[-1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_videos(tmp_path_factory.mktemp("videos"), 4)


@given(st.integers(1, 20), st.integers(1, 6), st.integers(0, 40))
def test_a_random_clip_starts_anywhere_that_it_fits(frames, stride, spare):
    op, count = ppa.RandomClip(frames=frames, stride=stride), (frames - 1) * stride + 1 + spare
    draws = (np.arange(spare + 1) + 0.5) / (spare + 1)
    clips = [op.frame_numbers(count, [draw]) for draw in draws]
    assert clips == [list(range(it, count, stride))[:frames] for it in range(spare + 1)]
    assert op.frame_numbers(count, [1 - 2**-53]) == clips[-1]


@pytest.mark.parametrize(("count", "frames"), [(100, 8), (33, 16), (8, 8), (9, 1)])
def test_a_uniform_clip_is_torchvisions(count, frames):
    video = np.arange(count, dtype=np.uint8).reshape(-1, 1, 1, 1)
    expected = functional.uniform_temporal_subsample(torch.from_numpy(video), frames)
    np.testing.assert_array_equal(ppa.UniformClip(frames=frames).apply(video, []), expected)


def test_a_uniform_clip_with_a_stride_is_in_the_middle():
    assert ppa.UniformClip(frames=3, stride=2).frame_numbers(11, []) == [3, 5, 7]


@pytest.mark.parametrize("op", [ppa.RandomClip, ppa.UniformClip])
def test_a_short_video_repeats_its_last_frame_or_loops_or_is_refused(op):
    video = np.arange(5, dtype=np.uint8).reshape(-1, 1, 1, 1)

    def clip(**options):
        return np.ravel(op(frames=5, stride=2, **options).apply(video, [0.9])).tolist()

    assert clip() == [0, 2, 4, 4, 4]
    assert clip(if_short="loop") == [0, 2, 4, 1, 3]
    with pytest.raises(ppa.BadValueError, match="it has 5 frames, and the clip spans 9"):
        clip(if_short="error")


def test_a_clip_has_the_frames_of_a_sequential_decode(folder):
    stages = ["decode_video", {"uniform_clip": {"frames": 3}}, {"center_crop": {"size": 40}}]
    batch = only_batch(video_pipeline(folder, stages))["video"]
    assert (batch.shape, batch.dtype) == ((4, 3, 40, 40, 3), torch.uint8)
    for clip, path in zip(batch, sorted(folder.glob("*/*")), strict=True):
        video = torch.from_numpy(sequential(path.read_bytes())).permute(0, 3, 1, 2)
        expected = functional.center_crop(functional.uniform_temporal_subsample(video, 3), 40)
        assert torch.equal(clip.permute(0, 3, 1, 2), expected)


RECIPES = {
    "crop": VIDEO_STAGES[3:],
    "colour": [
        {"random_resized_crop": {"size": 24, "interpolation": "bicubic"}},
        {"maybe": {"stages": [{"color_jitter": {"brightness": 0.4, "hue": 0.1}}], "p": 0.7}},
        "rand_augment",
        NORMALIZE,
        {"random_erasing": {"p": 1, "value": "noise"}},
    ],
    "floats": [NORMALIZE, {"random_crop": {"size": 30}}, "random_flip"],
    "padded floats": [NORMALIZE, {"center_crop": {"size": 50}}],
    "grey": ["grayscale", {"center_crop": {"size": [20, 7]}}, "normalize"],
    "pixels": [{"random_crop": {"size": 32, "padding": 4}}, "random_flip"],
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_frame_gets_what_an_image_gets_from_the_same_draws(folder, recipe):
    pipeline = video_pipeline(folder, [*VIDEO_STAGES[:3], *RECIPES[recipe]])
    batch, listing = only_batch(pipeline)["video"].numpy(), list_source(pipeline)
    on_images = ppa.Pipeline(source=pipeline.source, stages=["decode_image", *RECIPES[recipe]])
    plan = compile_plan(on_images, 1)
    draws = plan.draw(0, 0, listing.catalog.ids)
    for row, clip in enumerate(batch):
        steps = list(StageTimer(pipeline, listing).steps(row))
        made = [
            next(plan.run({"video": frame}, draws, row, CpuTimes()))[1]["video"]
            for frame in steps[3][1][0]["video"]
        ]
        expected = np.stack(made, axis=int(clip.dtype == np.float32))
        np.testing.assert_array_equal(clip, expected, strict=True)
        np.testing.assert_array_equal(steps[-1][1][0]["video"], expected)  # the ops one by one
        np.testing.assert_array_equal(preview_frames(steps[-1][1][0]["video"], 2), made[::3])


def test_the_ops_after_the_clip_are_one_kernel(folder):
    checked = ppa.check(video_pipeline(folder))
    assert checked.fused == ["random_resized_crop", "random_flip", "normalize"]
    assert checked.stages[-1].output == "float32 3×4×32×32"
    assert [it.eligible for it in checked.stages] == [True] * 3 + [False] * 4
    assert all(stage.cpu_us > 0 for stage in checked.stages)


@pytest.mark.parametrize(
    "options",
    [
        {"channels_last": True},
        {"dtype": "float16"},
        {"dtype": "bfloat16", "channels_last": True},
        {"normalize_on": "device"},
        {"normalize_on": "device", "channels_last": True},
    ],
    ids=str,
)
def test_a_batch_of_clips_comes_in_any_format(folder, options):
    plain = only_batch(video_pipeline(folder))["video"]
    made = only_batch(video_pipeline(folder), **options)["video"]
    assert plain.is_contiguous()
    assert torch.equal(made, plain.to(getattr(torch, options.get("dtype", "float32"))))
    layout = torch.channels_last_3d if "channels_last" in options else torch.contiguous_format
    assert made.is_contiguous(memory_format=layout)


def test_views_take_clips_of_their_own_and_batches_can_be_mixed(folder):
    views = {"views": {"names": ["a", "b"], "stages": VIDEO_STAGES[2:]}}
    batch = only_batch(video_pipeline(folder, [*VIDEO_STAGES[:2], views]))
    assert batch["a"].shape == batch["b"].shape == (4, 3, 4, 32, 32)
    assert not torch.equal(batch["a"], batch["b"])
    mixed = only_batch(video_pipeline(folder, [*VIDEO_STAGES, {"cutmix": {"classes": 2}}]))
    assert (mixed["video"].shape, mixed["label"].shape) == ((4, 3, 4, 32, 32), (4, 2))


def test_whole_videos_are_padded(folder):
    batch = only_batch(video_pipeline(folder, ["decode_video", {"resize": {"size": [8, 8]}}]))
    assert batch["video"].shape == (4, 34, 8, 8, 3)
    assert sorted(batch["video_length"].tolist()) == [7, 16, 25, 34]


def test_whole_videos_are_batched_by_length(folder):
    stages = ["decode_video", {"resize": {"size": [8, 8]}}, "batch_by_length"]
    pipeline = video_pipeline(folder, stages)
    for store in (None, ppa.build(pipeline, "store", split="decode_video")):
        batches = ppa.Loader(pipeline, store)
        assert sorted(it["video"].shape[1] for it in batches) == [7, 16, 25, 34]


def test_a_contact_sheet_shows_frames_after_every_stage(folder):
    pipeline = video_pipeline(folder)
    for row in sheet_cells(pipeline, list_source(pipeline)):
        assert [cell.picture is not None for cell in row] == [False] + [True] * 6
        assert np.array_equal(row[-1].picture, row[-2].picture)  # normalising is undone


def reverse(clip):
    return clip[::-1]


def test_a_python_stage_is_given_the_clip_as_an_array(folder):
    stages = ["decode_video", CLIP, {"center_crop": {"size": 16}}]
    plain = only_batch(video_pipeline(folder, stages))["video"]
    assert torch.equal(
        only_batch(video_pipeline(folder, [*stages, reverse]))["video"], plain.flip(1)
    )


def test_misplaced_stages_are_explained(folder):
    with pytest.raises(ppa.SpecError, match="Move it before normalize"):
        video_pipeline(folder, ["decode_video", NORMALIZE, CLIP])
    with pytest.raises(ppa.SpecError, match="Put decode_video before it"):
        video_pipeline(folder, [CLIP])
