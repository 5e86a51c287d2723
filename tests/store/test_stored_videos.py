import csv
import itertools
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import torch
import torchvision

import ppa
from conftest import ROOT, epoch_of, only_batch, pixels, real, same
from ppa import machine
from ppa.store import spool
from videos import VIDEO_STAGES, encode_video, scene, sequential, video_pipeline, write_videos

SPLITS = ["none", "packed", "decode_video", "resize"]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return video_pipeline(write_videos(tmp_path_factory.mktemp("videos")))


@pytest.fixture(scope="module")
def resized(clips, tmp_path_factory):
    return ppa.build(clips, tmp_path_factory.mktemp("store"), split="resize", shard_size="500kB")


def two_epochs(pipeline, store=None, **options):
    loader = ppa.Loader(pipeline, store, batch_size=3, seed=5, **options)
    return np.stack([epoch_of(loader, "video") for _ in range(2)])


@pytest.fixture(scope="module")
def expected(clips):
    epochs = two_epochs(clips)
    assert epochs.shape == (2, 8, 3, 4, 32, 32)
    assert not same(np.sort(epochs[0], None), np.sort(epochs[1], None))
    return epochs


@pytest.mark.parametrize("codec", ["none", "zstd"])
@pytest.mark.parametrize("split", [*SPLITS, {"none": 0.3, "packed": 0.3, "resize": 0.4}], ids=str)
def test_every_exact_split_gives_the_same_bits(clips, expected, split, codec):
    store = ppa.build(clips, "store", split=split, codec=codec)
    assert same(two_epochs(clips, store), expected)
    assert ppa.verify(store, clips).ok


@pytest.mark.parametrize("split", ["packed", "resize"])
@pytest.mark.parametrize(
    "options",
    [
        {"workers": 0},
        {"executor": "processes", "workers": 2},
        {"cache": "memory"},
        {"cache": "cold"},
        {"cache": "cold", "executor": "processes", "workers": 2},
        {"verify": False},
    ],
    ids=str,
)
def test_every_way_of_reading_gives_the_same_bits(clips, expected, split, options):
    assert same(two_epochs(clips, ppa.build(clips, "store", split=split), **options), expected)


def test_the_source_can_be_held_in_memory(clips, expected):
    assert same(two_epochs(clips, cache="memory"), expected)


@pytest.mark.parametrize("split", ["uniform_clip", "center_crop", "normalize"])
def test_a_fixed_clip_can_be_stored_after_any_stage(clips, split):
    stages = [{"uniform_clip": {"frames": 9}}, {"center_crop": {"size": 32}}, "normalize"]
    pipeline = video_pipeline(clips.source.path, [*VIDEO_STAGES[:2], *stages, "random_flip"])
    assert same(two_epochs(pipeline, ppa.build(pipeline, "s", split=split)), two_epochs(pipeline))


def test_a_store_gives_its_videos_back(clips):
    path = sorted(
        itertools.chain(*(it.iterdir() for it in ROOT.joinpath(clips.source.path).iterdir()))
    )[1]
    assert ppa.build(clips, "packed", split="packed")[1]["video"] == path.read_bytes()
    frames = ppa.build(clips, "frames", split="decode_video")[1]["video"]
    assert same(frames, sequential(path.read_bytes()))


def test_packed_videos_serve_a_pipeline_with_another_decoder(clips):
    sizes = video_pipeline(clips.source.path, [len])
    for built, loaded in [(clips, sizes), (sizes, clips)]:
        store = ppa.build(built, str(len(built.stages)), split="packed", codec="lz4")
        assert same(only_batch(loaded, store), only_batch(loaded))


@pytest.mark.parametrize("split", ["packed", "decode_video"])
def test_a_change_at_a_videos_end_makes_its_store_stale(split, tmp_path):
    (path := tmp_path / "in" / "a" / "0.y4m").parent.mkdir(parents=True)
    path.write_bytes(data := encode_video(scene(0, 99), "yuv4mpegpipe", "rawvideo"))
    store = ppa.build(pipeline := video_pipeline("in"), "store", split=split)
    path.write_bytes(data)
    assert same(only_batch(pipeline, store), only_batch(pipeline))
    path.write_bytes(data[:-99] + bytes(99))
    with pytest.raises(ppa.StoreError, match=r"a/0.y4m now comes out otherwise"):
        only_batch(pipeline, store)


@pytest.mark.parametrize("kind", ["table", "tar"])
def test_videos_come_from_other_sources(clips, kind, tmp_path):
    paths = sorted(tmp_path.joinpath(clips.source.path).glob("*/*"))
    if kind == "table":
        with open("list.csv", "w", newline="") as file:
            csv.writer(file).writerows([["video"], *([path] for path in paths)])
        source = {"type": "table", "path": "list.csv", "field": "video"}
    else:
        with tarfile.open("all.tar", "w") as archive:
            for path in paths:
                archive.add(path, f"{path.parent.name}_{path.name}")
        source = {"type": "webdataset", "path": "all.tar", "field": "video", "endings": ["mp4"]}
    stages = [*VIDEO_STAGES[:2], {"uniform_clip": {"frames": 2}}, {"center_crop": {"size": 32}}]
    pipeline = ppa.Pipeline(source=source, stages=stages)
    wanted = only_batch(video_pipeline(clips.source.path, stages))["video"]
    for store in (None, *(ppa.build(pipeline, it, split=it) for it in ("packed", "resize"))):
        assert same(only_batch(pipeline, store)["video"], wanted)


def test_ranks_share_an_epoch_and_resume_exactly(clips, resized, expected):
    def loader(**options):
        return ppa.Loader(clips, resized, batch_size=2, seed=5, **options)

    shares = [epoch_of(loader(rank=rank, world_size=2), "video") for rank in range(2)]
    assert sorted(it.tobytes() for it in np.concatenate(shares)) == sorted(
        it.tobytes() for it in expected[0]
    )
    first, resumed = loader(), loader(executor="processes", workers=2)
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    assert same(epoch_of(resumed, "video"), expected[0, 2:])


def test_stores_of_videos_can_be_mixed(clips, resized):
    packed = ppa.build(clips, "store", split="packed")
    copy = shutil.copytree(resized.path, "copy")
    assert same(*(two_epochs(clips, {resized.path: 1, it: 1}) for it in (packed.path, copy)))


def test_a_dataset_gives_the_loaders_clips(clips, resized):
    (dataset := ppa.Dataset(clips, resized)).set_epoch(0)
    (batch,) = torch.utils.data.DataLoader(dataset, batch_size=8, num_workers=1)
    assert same(batch["video"], only_batch(clips)["video"])


@pytest.mark.parametrize("rewrites", ["jpeg95", "cap40+jpeg95"])
def test_frames_as_jpeg_are_smaller_and_nearly_the_same(tmp_path, rewrites):
    ramp = np.linspace(0, 200, 64)[:, None] + np.arange(3) * 20
    frames = (np.broadcast_to(np.roll(ramp, n, 0), (48, 64, 3)).astype(np.uint8) for n in range(30))
    (tmp_path / "in" / "a").mkdir(parents=True)
    (tmp_path / "in" / "a" / "0.mp4").write_bytes(encode_video(frames))
    pipeline = video_pipeline("in", ["decode_video", *VIDEO_STAGES[2:5]])
    store = ppa.build(pipeline, "jpeg", split="decode_video", rewrites=rewrites)
    assert store.bytes_total < ppa.build(pipeline, "raw", split="decode_video").bytes_total / 2
    made, exact = (only_batch(pipeline, it)["video"].float() for it in (store, None))
    assert 0 < (made - exact).abs().mean() < 8


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """One long video that does not compress."""
    folder = tmp_path_factory.mktemp("noisy")
    frames = (pixels(number, 96, 128) for number in range(600))
    (folder / "a").mkdir()
    (folder / "a" / "long.mp4").write_bytes(encode_video(frames, options={"preset": "ultrafast"}))
    return video_pipeline(folder)


@pytest.mark.parametrize("split", ["packed", "decode_video"])
def test_a_first_epoch_reads_little_more_than_the_clip(noisy, split):
    store = ppa.build(noisy, "store", split=split)
    only_batch(noisy, store)  # which loads the kernels
    before = machine.logical_bytes_read()
    assert len(list(ppa.Loader(noisy, store.path))) == 1
    assert machine.logical_bytes_read() - before < store.bytes_total / 5


@pytest.mark.parametrize("split", ["packed", "resize"])
@pytest.mark.parametrize("where", ["frames", "table"])
def test_damage_to_a_store_is_found_in_any_epoch(noisy, split, where):
    store = ppa.build(noisy, "store", split=split)
    list(loader := ppa.Loader(noisy, store))
    _, offset, length = store.index.fields["video"].extents[0].tolist()
    shard = np.memmap(store.shard_paths[0], mode="r+")[offset : offset + length]
    shard[slice(length * 9 // 10, None, -1000) if where == "frames" else -1] ^= 1
    shard.flush()
    with pytest.raises(ppa.ReadError, match=r"is damaged: the video of a/long.mp4 does not match"):
        list(loader)
    assert not ppa.verify(store).ok


def damage(data, how):
    if how == "cut":
        return data[: len(data) // 2]
    start = data.index(b"mdat")
    start, end = start + 1500, start + int.from_bytes(data[start - 4 : start]) - 4
    return data[:start] + np.random.default_rng(0).bytes(end - start) + data[end:]


@pytest.mark.parametrize("how", ["cut", "overwritten"])
def test_a_bad_video_is_named_or_skipped(clips, how, tmp_path):
    folder = shutil.copytree(clips.source.path, tmp_path / "in")
    (folder / "run" / "bad.mp4").write_bytes(damage(encode_video(scene(0, 60)), how))
    pipeline, said = video_pipeline(folder), r"run/bad.mp4: decode_video failed: .*(early|damaged)"
    with pytest.raises(ppa.SampleError, match=said):
        only_batch(pipeline)
    with pytest.raises(ppa.SampleError, match=said):
        ppa.build(pipeline, "strict", split="resize")
    assert ["run/bad.mp4" in it for it in ppa.check(pipeline).failures] == [True]
    store = ppa.build(pipeline, "store", split="resize", on_error="skip", max_rejects=1)
    assert [it.key for it in store.manifest.rejects] == ["run/bad.mp4"]
    assert same(only_batch(pipeline, store), only_batch(clips))
    loader = ppa.Loader(pipeline, on_error="skip", max_rejects=9)
    assert len(epoch_of(loader, "video")) == 9
    assert loader.skipped


def test_damage_that_shows_only_in_the_clip_is_named(tmp_path):
    data = encode_video(scene(0, 60))
    start = data.index(b"mdat") + (len(data) - data.index(b"moov"))
    middle = (start + data.index(b"moov")) // 2
    (tmp_path / "in" / "a").mkdir(parents=True)
    (tmp_path / "in" / "a" / "bad.mp4").write_bytes(
        data[:middle] + bytes(900) + data[middle + 900 :]
    )
    every_frame = [VIDEO_STAGES[0], {"uniform_clip": {"frames": 60}}]
    for more in ([], VIDEO_STAGES[3:], ["normalize"]):
        with pytest.raises(ppa.SampleError, match=r"a/bad.mp4: decode_video failed: it .* damaged"):
            only_batch(video_pipeline("in", every_frame + more))


def name_length(name):
    return len(name)


def test_spooled_videos_are_stored_like_others(clips, resized, expected, monkeypatch, tmp_path):
    monkeypatch.setattr(spool, "HELD_BYTES", 50_000)
    store = ppa.build(clips, "store", split="resize", shard_size="500kB")
    assert store.manifest.shards == resized.manifest.shards
    parts = [spool.spooled([np.full(size, n, np.uint8)], None) for n, size in enumerate([9, 10**5])]
    assert spool.joined(parts).to_pybytes() == b"".join(parts)

    # A stage of the user's is run in processes, from which the videos come in files.
    with open("list.csv", "w", newline="") as file:
        rows = ([path, path.stem] for path in tmp_path.joinpath(clips.source.path).glob("*/*"))
        csv.writer(file).writerows([["video", "name"], *rows])
    source = {"type": "table", "path": "list.csv", "field": "video", "extras": ["name"]}
    own = ppa.Python(name_length, field="name")
    pipeline = ppa.Pipeline(source=source, stages=[own, *VIDEO_STAGES])
    assert same(
        two_epochs(pipeline, ppa.build(pipeline, "own", split="resize")), two_epochs(pipeline)
    )
    assert not list(tmp_path.glob("own/*.partial"))


@pytest.mark.parametrize("split", ["none", "packed", "resize"])
def test_videos_load_from_an_object_store(clips, expected, s3, split, monkeypatch):
    monkeypatch.setattr("ppa.engine.readers.source.SMALL_FILE", 6000)  # some are read in parts
    s3.upload(ROOT / clips.source.path, "videos")
    remote = video_pipeline(f"{s3.url}/videos")
    assert same(two_epochs(remote, ppa.build(remote, f"{s3.url}/store", split=split)), expected)


def test_the_bundled_pipeline_is_exact_on_real_videos(tmp_path):
    (tmp_path / "in" / "traffic").mkdir(parents=True)
    shutil.copy(real("video") / "cars.mp4", tmp_path / "in" / "traffic")
    pipeline = ppa.load(ROOT / "pipelines" / "video.yaml", "in")
    made = two_epochs(pipeline, ppa.build(pipeline, "store", split="resize"))
    assert made.shape == (2, 1, 3, 16, 224, 224)
    assert same(made, two_epochs(pipeline))


PEAK = """
import resource, sys, ppa
pipeline = ppa.load(sys.argv[1], sys.argv[2])
for split in ("packed", "decode_video"):
    store = ppa.build(pipeline, f"{sys.argv[2]}-{split}", split=split)
    assert len(list(ppa.Loader(pipeline, store))) == len(list(ppa.Loader(pipeline))) == 1
ppa.check(pipeline)
ppa.profile(pipeline, budget="5s", batch_size=2)
both = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
print(max(resource.getrusage(it).ru_maxrss for it in both))
"""


@pytest.mark.slow
def test_memory_does_not_grow_with_a_videos_length(tmp_path):
    def peak_mb(count):
        (folder := tmp_path / str(count) / "a").mkdir(parents=True)
        frames = itertools.islice(itertools.cycle([pixels(n, 256, 320) for n in range(9)]), count)
        (folder / "0.mp4").write_bytes(encode_video(frames, options={"preset": "ultrafast"}))
        command = [sys.executable, "-c", PEAK, ROOT / "pipelines" / "video.yaml", folder.parent]
        return int(subprocess.check_output(command).split()[-1]) / 1024

    # The long one's file has over 150 MB, and its frames have 1,000.
    assert peak_mb(4000) < peak_mb(200) + 75


@pytest.mark.slow
def test_a_profile_knows_that_only_clips_are_read(tmp_path):
    for number in range(4):
        (path := tmp_path / "in" / "a" / f"{number}.mp4").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_video(scene(number, 200, (240, 320))))
    pipeline = video_pipeline("in")
    run = ppa.profile(pipeline, budget="20s", allow_lossy=True)
    split = next(it for it in run.splits if it.variant == ("resize", "", "none"))
    assert (split.bytes_per_sample, split.read_share) == pytest.approx((200 * 36 * 48 * 3, 4 / 200))
    assert any(it.rewrites == "jpeg90" and it.psnr_db > 15 for it in run.splits)
    assert ppa.recommend(exact=True).best.split == "resize"
    slow_disk = ppa.recommend(exact=True, dataset_size=10**7, disk="10MB/s")
    raw = next(it for it in slow_disk.candidates if it.strategy.variant == split.variant)
    assert raw.samples_per_s == pytest.approx(10e6 / (4 * 36 * 48 * 3), 0.05)


@pytest.mark.slow
def test_a_video_model_learns_from_the_loader(tmp_path):
    for number in range(16):
        frames = list(scene(number, 24))
        path = tmp_path / "in" / ("forward", "backward")[number % 2] / f"{number}.mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_video(frames[:: -1 if number % 2 else 1]))
    crop = {"random_crop": {"size": 32}}
    pipeline = video_pipeline("in", [*VIDEO_STAGES[:3], crop, VIDEO_STAGES[-1]])
    loader = ppa.Loader(pipeline, ppa.build(pipeline, "store", split="resize"), batch_size=16)
    torch.manual_seed(0)
    resnet = torchvision.models.video.resnet
    model = resnet.VideoResNet(
        resnet.BasicBlock, [resnet.Conv3DSimple] * 4, [1] * 4, resnet.BasicStem, 2
    )
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-4), []
    for batch in itertools.chain.from_iterable([loader] * 20):
        loss = torch.nn.functional.cross_entropy(model(batch["video"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert np.mean(losses[-3:]) < np.mean(losses[:3]) / 2
