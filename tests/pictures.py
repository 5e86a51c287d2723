"""Images on which a wrong op shows, and how far one image is from another."""

import numpy as np
from hypothesis import strategies as st
from PIL import Image

from conftest import pixels


def picture(seed, height, width, channels=3):
    """Noise, with a flat patch and an uneven histogram that does not reach both ends."""
    image = pixels(seed, height, width, channels)
    image = image if seed % 2 else (image.astype(float) ** 2 / 340 + 20).astype(np.uint8)
    image[: height // 3, : width // 3] = image[0, 0]
    return image


sides = st.integers(1, 70)
pictures = st.builds(picture, st.integers(0, 999), sides, sides, st.sampled_from([3, 3, 1]))
seeds = st.integers(0, 10**6)


def as_pil(image):
    return Image.fromarray(image if image.shape[2] == 3 else image[:, :, 0])


def distance(ours, theirs):
    """The largest difference in levels. `theirs` may be a PIL image, an array or a tensor."""
    theirs = np.atleast_3d(theirs.permute(1, 2, 0) if hasattr(theirs, "permute") else theirs)
    assert ours.shape == theirs.shape
    return np.abs(ours.astype(float) - theirs).max()


def draws_for(op, seed, count=None):
    return np.random.default_rng(seed).random((count, op.draws) if count else op.draws)
