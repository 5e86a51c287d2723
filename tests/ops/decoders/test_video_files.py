import functools
import io

import av
import numpy as np
import pytest

from conftest import encoded, pixels, real
from ppa.errors import BadValueError, SampleError
from ppa.ops.decoders.video_frames import DecodedFrames
from ppa.ops.video import DecodeVideo
from ppa.pipeline.lazy import BytesFile
from videos import encode_video, scene, sequential

COUNT = 70
B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}
OPEN_GOP = {"x264-params": "bframes=3:b-adapt=0:scenecut=0:open-gop=1:keyint=14"}
HEVC = {"x265-params": "keyint=14:open-gop=1:bframes=3:b-adapt=0:log-level=none:pools=none"}
UNEVEN = np.random.default_rng(0).choice([1, 1, 2, 9], COUNT).cumsum()
SEEKABLE = {
    "b-frames": ("mp4", "libx264", B_FRAMES, {}),
    "open-gop": ("mp4", "libx264", OPEN_GOP, {}),
    "open-gop-mkv": ("matroska", "libx264", OPEN_GOP, {}),
    "variable-rate": ("mp4", "libx264", B_FRAMES, {"times": UNEVEN}),
    "variable-rate-mkv": ("matroska", "libx264", B_FRAMES, {"times": UNEVEN}),
    "edit-list": ("mp4", "libx264", B_FRAMES, {"times": np.arange(COUNT) - 5}),
    "late-start": ("mov", "libx264", B_FRAMES, {"times": np.arange(COUNT) + 40}),
    "fragments": ("mp4", "libx264", B_FRAMES, {"muxing": {"movflags": "frag_keyframe"}}),
    "ten-bits": ("mp4", "libx264", B_FRAMES, {"pixel_format": "yuv420p10le"}),
    "hevc": ("mp4", "libx265", HEVC, {}),
    "transport-stream": ("mpegts", "libx264", B_FRAMES, {}),
    "flv": ("flv", "libx264", B_FRAMES, {}),
    "vp8": ("webm", "libvpx", {"auto-alt-ref": "1"}, {}),
    "vp9": ("webm", "libvpx-vp9", {"cpu-used": "8"}, {}),
    "av1": ("mp4", "libsvtav1", {"preset": "12"}, {}),
    "mpeg4-avi": ("avi", "mpeg4", {}, {}),
    "mpeg4-b-frames": ("mp4", "mpeg4", {"bf": "2"}, {}),
    "mjpeg": ("avi", "mjpeg", {}, {"pixel_format": "yuvj420p"}),
    "ffv1": ("matroska", "ffv1", {}, {}),
    "prores": ("mov", "prores", {}, {"pixel_format": "yuv422p10le"}),
    "wmv": ("asf", "wmv2", {}, {}),
}
AWKWARD = {
    "b-frames-avi": ("avi", "libx264", B_FRAMES, {}),
    "mpeg4-b-frames-avi": ("avi", "mpeg4", {"bf": "2"}, {}),
    "mpeg2": ("mpeg", "mpeg2video", {"bf": "2"}, {}),
    "intra-refresh": ("mp4", "libx264", {"x264-params": "intra-refresh=1:keyint=12"}, {}),
    "mxf": ("mxf", "mpeg2video", {}, {}),
    "ogg": ("ogg", "libvpx", {}, {}),
    "no-container": ("h264", "libx264", B_FRAMES, {}),
}


@functools.cache
def video(kind):
    container, codec, options, more = (SEEKABLE | AWKWARD)[kind]
    return encode_video(scene(1, COUNT, (64, 80)), container, codec, options, **more)


def decode(data):
    return DecodeVideo().apply(data, np.empty(0))


def assert_clips_are_exact(data, starts):
    frames, expected = decode(data), sequential(data)
    assert frames.shape == expected.shape
    for start in starts:
        numbers = list(range(start, len(expected), 1 + start % 7 * 3))[:4]
        np.testing.assert_array_equal(list(frames.read(numbers)), expected[numbers], str(numbers))


@pytest.fixture
def only_seeking(monkeypatch):
    monkeypatch.setattr(DecodedFrames, "_from_the_start", lambda *_: pytest.fail("no seek"))


@pytest.mark.parametrize("kind", SEEKABLE)
@pytest.mark.usefixtures("only_seeking")
def test_frames_after_a_seek_are_those_of_a_sequential_decode(kind):
    assert_clips_are_exact(video(kind), range(COUNT - 5))


@pytest.mark.parametrize("kind", AWKWARD)
def test_frames_are_exact_where_timestamps_or_keyframes_mislead(kind):
    assert_clips_are_exact(video(kind), range(COUNT))


@pytest.mark.parametrize("kind", [*SEEKABLE, *AWKWARD])
def test_all_frames_are_those_of_a_sequential_decode(kind):
    np.testing.assert_array_equal(decode(video(kind)), sequential(video(kind)))


@pytest.mark.parametrize("name", ["bottles", "cars"])
@pytest.mark.usefixtures("only_seeking")
def test_real_videos_are_exact_after_a_seek(name):
    path = real("video") / f"{name}.mp4"
    clips = [[0, 4], [58, 60, 62], [245, 249, 250, 253], [20, 310, 376]]
    with av.open(path) as container:
        frames = enumerate(container.decode(video=0))
        wanted = {number for clip in clips for number in clip}
        expected = {n: it.to_ndarray(format="rgb24") for n, it in frames if n in wanted}
        count = container.streams.video[0].frames
    ours = decode(path.read_bytes())
    assert len(ours) == count
    for clip in clips:
        np.testing.assert_array_equal(list(ours.read(clip)), [expected[n] for n in clip])


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_rotation_tag_is_applied(degrees, mirrored):
    data = encode_video(scene(2, 20), display=(degrees, mirrored))
    expected = np.rot90(sequential(data), degrees // 90, (1, 2))  # anticlockwise, as PyAV counts
    expected = expected[:, :, ::-1] if mirrored else expected
    assert decode(data).shape == expected.shape
    np.testing.assert_array_equal(decode(data).take([3, 15]), expected[[3, 15]])


def test_a_tag_that_is_not_utf_8_does_no_harm():
    data = encode_video(scene(1, 3))
    tagged = data.replace(b"VideoHandler", "VidéoHandler".encode("latin-1"))
    assert tagged != data
    np.testing.assert_array_equal(list(decode(tagged).read([0, 1, 2])), sequential(data))


def test_frames_keep_the_first_size_when_the_stream_changes_it():
    data = b"".join(encode_video(scene(3, 12, it), "h264") for it in [(48, 64), (96, 128)])
    assert np.asarray(decode(data)).shape == (24, 48, 64, 3)


def test_a_clip_reads_only_from_the_keyframe_before_it():
    class Counted(BytesFile):
        def read(self, offset, length):
            self.bytes_read += len(data := super().read(offset, length))
            return data

    noise = (pixels(number, 96, 128) for number in range(300))
    frames = decode(file := Counted(encode_video(noise, options={"preset": "ultrafast"})))
    file.bytes_read = 0
    assert len(list(frames.read([270, 274]))) == 2
    assert 0 < file.bytes_read < file.size / 4


@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
@pytest.mark.parametrize(
    "kind",
    ["b-frames", "fragments", "open-gop-mkv", "vp9", "mpeg4-avi", "transport-stream", "wmv", "flv"],
)
def test_a_file_that_is_cut_short_is_refused_whichever_frames_are_wanted(kind, share):
    with pytest.raises(BadValueError, match=r"ends early|damaged"):
        decode(video(kind)[: int(share * len(video(kind))) | 1])


@pytest.mark.parametrize(
    "kind", ["variable-rate-mkv", "vp9", "flv", "transport-stream", "fragments", "mjpeg"]
)
def test_a_hole_that_would_lose_frames_is_refused(kind):
    data, third = video(kind), len(video(kind)) // 3
    with pytest.raises(BadValueError, match="damaged at byte"):
        decode(data[:third] + bytes(third) + data[2 * third :])


@pytest.mark.parametrize(
    ("kind", "name", "offset"),
    [
        ("b-frames", b"stsz", 200),
        ("fragments", b"moof", -4),
        ("fragments", b"traf", -4),
        ("mpeg4-avi", b"idx1", 200),
        ("b-frames-avi", b"movi", 4),
        ("b-frames-avi", b"movi", -8),
    ],
)
def test_a_hole_in_a_table_of_frames_is_refused(kind, name, offset):
    data, at = video(kind), video(kind).rindex(name) + offset
    with pytest.raises(BadValueError, match="damaged"):
        decode(data[:at] + bytes(32) + data[at + 32 :])


def test_the_empty_frames_of_an_avi_file_are_no_damage():
    data = encode_video(scene(4, COUNT), "avi", "mpeg4", times=UNEVEN)
    assert_clips_are_exact(data, [0, 20])


def test_a_live_recording_and_a_trailer_are_no_damage():
    live = encode_video(scene(4, 30), "matroska", muxing={"live": "1"})
    padded = [video(kind) + bytes(99) for kind in ("vp9", "fragments", "mpeg4-avi")]
    for data in (live, video("b-frames") + b"camera notes", *padded):
        assert_clips_are_exact(data, [0, 20])


def test_a_damaged_frame_is_an_error_and_is_not_painted_over():
    data = bytearray(video("b-frames"))
    with av.open(io.BytesIO(data)) as container:
        packet = [it for it in container.demux() if it.is_keyframe][2]
        data[packet.pos + 40 : packet.pos + packet.size] = bytes(packet.size - 40)
    frames = decode(bytes(data))
    assert len(list(frames.read([0, 5]))) == 2
    with pytest.raises(SampleError, match=r"decode_video failed: it .* damaged"):
        list(frames.read([26, 28]))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "the file is empty"),
        (b"some notes\n" * 40, "no video"),
        (encoded(pixels(0, 32, 32)), "no video"),
        (b"ffconcat version 1.0\nfile other.mp4\n", "no video"),
    ],
    ids=["empty", "text", "photograph", "playlist"],
)
def test_other_files_are_refused(data, reason, tmp_path):
    (tmp_path / "other.mp4").write_bytes(video("b-frames"))
    with pytest.raises(BadValueError, match=reason):
        decode(data)


def test_sound_is_passed_over_and_is_no_video_by_itself():
    def with_sound(packets):
        with av.open(file := io.BytesIO(), "w", format="mp4") as output:
            sound = output.add_stream("aac", 16000, layout="mono")
            copy = output.add_stream_from_template(packets[0].stream) if packets else None
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 64000), "f4"), "fltp", "mono")
            silence.sample_rate, silence.pts = 16000, 0
            output.mux([*sound.encode(silence), *sound.encode()])
            for packet in packets:
                packet.stream = copy
                output.mux(packet)
        return file.getvalue()

    with av.open(io.BytesIO(video("b-frames"))) as container:
        both = with_sound([packet for packet in container.demux() if packet.size])
    assert_clips_are_exact(both, range(0, COUNT, 9))
    with pytest.raises(BadValueError, match="no video stream"):
        decode(with_sound([]))
