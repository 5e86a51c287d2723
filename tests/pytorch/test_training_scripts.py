"""Whole training scripts on `ppa.Loader`: the manual's, and one under torchrun."""

import itertools
import json
import re

import pytest

import ppa
from conftest import ROOT, real, write_photos
from training_jobs import run_torchrun

RANKS = """
import json, sys, ppa, torch.distributed as dist
dist.init_process_group("gloo")
pipeline = ppa.load("spec.yaml")
store = ppa.build(pipeline, "store", split="resize", shard_size="60kB", quiet=True)
seen = {"built": store.outcome.built}
for name, options in {"even": {}, "once": {"even": False}, "block": {"shuffle": "block"}}.items():
    seen[name] = []
    for batch in ppa.Loader(pipeline, store, batch_size=4, with_index=True, **options):
        seen[name].append(batch["index"].tolist())
        if name != "once":
            dist.all_reduce(batch["label"].sum())  # which would hang if the step counts differed
json.dump(seen, open(f"rank{dist.get_rank()}.json", "w"))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_ranks_under_torchrun_build_once_and_share_a_count_that_does_not_divide(pipeline, tmp_path):
    (tmp_path / "spec.yaml").write_text(
        json.dumps(pipeline.with_data(write_photos(tmp_path / "p", 25)).to_dict())
    )
    (tmp_path / "train.py").write_text(RANKS)
    assert (done := run_torchrun(3, "train.py")).returncode == 0, done.stderr
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(3)]
    assert sorted(rank["built"] for rank in ranks) == [0, 0, 25]
    for name in ("even", "block", "once"):
        given = sorted(index for rank in ranks for batch in rank[name] for index in batch)
        assert [len(rank[name]) for rank in ranks] == ([3, 2, 2] if name == "once" else [3, 3, 3])
        assert (sorted(set(given)), len(given)) == (list(range(25)), 25 if name == "once" else 27)


@pytest.mark.parametrize("data", ["generated", "real"])
def test_the_documented_training_has_the_same_losses_from_any_split_and_across_a_resume(
    data, tmp_path
):
    folder = real("photos") if data == "real" else write_photos(tmp_path / "photos", 100)
    (tmp_path / "pipelines").symlink_to(ROOT / "pipelines")
    script = {"__name__": "train"}
    exec(
        re.search(
            r"```python\n(.*?)```", (ROOT / "docs/guides/training-loop.md").read_text(), re.S
        )[1],
        script,
    )
    store = ppa.build(ppa.load("pipelines/images.yaml", folder), "store", split="resize")
    expected = list(script["train"](folder, None, "a.pt"))
    assert list(script["train"](folder, store, "b.pt")) == expected
    assert len(set(expected)) == len(expected) > 6

    before = list(itertools.islice(script["train"](folder, store, "c.pt"), len(expected) // 2 + 1))
    assert before + list(script["train"](folder, store, "c.pt")) == expected
