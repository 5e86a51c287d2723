import math

import numpy as np
import pytest
from PIL import Image

from conftest import pipeline_on, pixels
from ppa.pipeline.splits import splits_of
from ppa.profiling.compression import measure_codecs
from ppa.sources.dispatch import list_source
from ppa.store.codecs import Codec

COUNT = 160


@pytest.mark.parametrize("codecs", [["none", "lz4", "zstd"], ["gzip"]])
def test_a_saving_is_right_even_if_the_first_samples_mislead(tmp_path, codecs):
    (tmp_path / "photos/cat").mkdir(parents=True)
    pictures = [pixels(seed, 48, 48) for seed in range(COUNT)]
    for position in np.random.default_rng(0).permutation(COUNT)[:32]:  # those tried first
        pictures[position][:] = 255
    for position, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / f"photos/cat/{position:03}.png")
    pipeline = pipeline_on(tmp_path / "photos", ["decode_image"])

    costs = measure_codecs(pipeline, list_source(pipeline), splits_of(pipeline), codecs, math.inf)

    assert {codec for _, codec in costs} == set(codecs) - {"none"}
    for codec in set(codecs) - {"none"}:
        shares = [len(Codec(codec).compress(it.ravel())) / it.size for it in pictures]
        assert costs[1, codec][0] == pytest.approx(np.mean(shares), rel=0.02)
