"""What native code must never do, and the short cuts that it takes through JPEGs."""

import ctypes
import itertools
import mmap
import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ppa
from conftest import pixels
from ppa import native
from ppa.ops import image_kernel
from ppa.ops.kernels import write

sides = st.integers(1, 150)


def test_a_kernel_can_not_allocate_memory_that_numba_might_free_under_it():
    def allocating(size):
        return np.empty(size).ctypes.data

    with pytest.raises(numba.TypingError, match="empty"):
        native.kernel(allocating)(4)


def test_resizing_survives_an_allocator_that_unmaps_what_is_freed():
    code = (
        "import numpy, ppa;"
        "print(ppa.Resize(size=(8, 16000)).apply(numpy.full((8, 8, 3), 7, 'u1'), ()).mean())"
    )
    eager = {"MALLOC_MMAP_THRESHOLD_": "4096", "MALLOC_TOP_PAD_": "0"}
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | eager)
    assert float(output) == 7


def test_a_cached_kernel_is_compiled_again_when_a_routine_in_another_file_changes(tmp_path):
    package = tmp_path / "more"
    package.mkdir()
    (package / "outer.py").write_text(
        "from ppa.native import kernel\nfrom ppa.inner import inner\n"
        "@kernel\ndef outer(): return inner()\n"
    )
    code = f"import ppa; ppa.__path__.append('{package}'); import ppa.outer as o; print(o.outer())"
    for answer in (1, 22):
        (package / "inner.py").write_text(
            f"from ppa.native import subroutine\n@subroutine\ndef inner(): return {answer}\n"
        )
        assert int(subprocess.check_output([sys.executable, "-c", code])) == answer


def fenced(array, at_end):
    """A copy that touches a page which can't be read or written, so that a stray access crashes."""
    page, pages = mmap.PAGESIZE, array.nbytes // mmap.PAGESIZE + 1
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * page), np.uint8)
    for guard in (0, pages + 1):
        address = ctypes.c_void_p(memory.ctypes.data + guard * page)
        assert ctypes.CDLL(None).mprotect(address, page, 0) == 0
    start = (pages + 1) * page - array.nbytes if at_end else page
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


FORMATS = [
    image_kernel.ImageFormat(*pair)
    for pair in itertools.product(["float32", "float16", "uint8"], [False, True])
]
FILTERS = ["bilinear", "bicubic", "lanczos", "nearest"]
PROGRAM_OPS = [
    *(ppa.Resize(name=it, size=(3, 200), interpolation=it) for it in FILTERS),
    *(
        ppa.RandomRotation(name=f"turn_{it}", degrees=180, expand=True, interpolation=it)
        for it in FILTERS[:2]
    ),
    ppa.RandomPerspective(p=1, distortion_scale=1, interpolation="nearest"),
    ppa.Pad(padding=(0, 7, 200, 1), padding_mode="reflect"),
    ppa.GaussianBlur(kernel_size=(41, 301), sigma=(0.1, 40)),
    ppa.ColorJitter(brightness=1, contrast=1, saturation=1, hue=0.5, hsv="8-bit"),
    ppa.Grayscale(),
    ppa.Grayscale(name="grey_rgb", channels=3),
    ppa.Sharpness(factor=2),
    ppa.Equalize(),
    ppa.TimmAugment(config="rand-n3-p1"),
]


@settings(max_examples=1500)
@given(sides, sides, sides, sides, st.sampled_from([1, 3]), st.sampled_from(FORMATS), st.randoms())
def test_writing_stays_within_the_rows_that_it_asks_for_and_the_memory_it_is_given(
    height, width, rows, columns, channels, format_, random
):
    size = (random.randint(1, rows), random.randint(1, columns))
    how = {"size": (rows, columns), "interpolation": random.choice(FILTERS)}
    resize = random.choice([ppa.Resize(**how), ppa.RandomResizedCrop(**how), None])
    stages = [resize, ppa.RandomCrop(size=size), ppa.RandomFlip()]
    stages += [*random.sample(PROGRAM_OPS, random.randint(0, 2)), ppa.Normalize(mean=0.5)]
    stages, at_end = [stage for stage in stages if stage], random.random() < 0.5
    image = pixels(0, *((height, width) if resize else (rows, columns)), channels)
    draws = {it.name: np.random.default_rng(height).random((1, it.draws)) for it in stages}
    kernel = image_kernel.ImageKernel(stages, format_)
    if (expected := kernel.apply(image, draws)) is None:
        assert max(height / rows, width / columns) > 32
        return

    out = fenced(np.zeros_like(expected)[None], at_end)
    prepared = kernel.prepare(np.array([image.shape]), draws)
    (window,) = prepared.windows
    needed = fenced(image[window["first_row"] : window["end_row"]], at_end)
    needed[:, : window["first_column"]] = needed[:, window["end_column"] :] = 77
    address = needed.ctypes.data - window["first_row"] * image[0].nbytes
    writer = kernel.writer(
        prepared, out, lambda size: fenced(pixels(1, size, 1, 1).ravel(), at_end)
    )
    write.write_batch(writer, prepared.windows, np.array([address]), np.array([0]))
    assert np.array_equal(out[0], expected)


@pytest.mark.parametrize("before", [1, 31 * 5, 32 * 5, 33 * 5, 3000])
def test_a_flat_image_keeps_every_level_however_far_it_shrinks(before):
    for level in (0, 1, 127, 254, 255):
        flat = np.full((before, before, 1), level, np.uint8)
        assert (ppa.Resize(size=5).apply(flat, ()) == level).all()


def test_compiling_is_announced_once_and_loading_from_the_cache_is_not(tmp_path):
    code = "import numpy, ppa; ppa.Invert().apply(numpy.zeros((2, 2, 3), 'u1'), ())"
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    said = [
        subprocess.run(
            [sys.executable, "-c", code], env=env, capture_output=True, text=True, check=True
        ).stderr
        for _ in range(2)
    ]
    assert [text.count("is compiling") for text in said] == [1, 0]
