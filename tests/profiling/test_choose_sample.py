import ppa
from ppa.profiling.sample import choose_sample
from ppa.sources.dispatch import list_source


def test_the_sample_is_seeded_and_has_large_files_in_proportion(tmp_path):
    for number in range(100):
        (tmp_path / str(number)).write_bytes(b"x" * (1000 if number < 10 else number))
    listing = list_source(ppa.Pipeline(source={"path": tmp_path}, stages=[]))
    samples = [choose_sample(listing, 20, seed).catalog.keys.to_pylist() for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2]
    assert [sum(int(key) < 10 for key in sample) for sample in samples] == [2, 2, 2]
