import importlib
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import ppa
from conftest import epoch_of, only_batch, pipeline_on, same
from ppa import Python
from ppa.building.ray_user_code import make_importable
from ppa.engine.workers.process_pool import run_in_subprocess


def numbers(*stages, count=12):
    source = ppa.PythonSource(call=lambda: [np.full(3, float(n)) for n in range(count)], field="x")
    return ppa.Pipeline(source=source, stages=stages)


def reasons(pipeline):
    check = ppa.check(pipeline)
    return [stage.stage for stage in check.stages if not stage.eligible], " ".join(check.notes)


def copies(x):
    for number in range(int(x[0]) % 3):
        yield x + number / 10


def noisy(x, rng):
    return x + rng.random()


@pytest.mark.slow
def test_all_four_kinds_give_the_same_samples_at_every_split():
    offset = 100
    pipeline = numbers(
        Python(lambda x: x[0] != 4, kind="filter", name="keep"),
        Python(copies, kind="expand"),
        lambda x: x + offset,
        Python(noisy, kind="random"),
    )
    expected = only_batch(pipeline, with_index=True)
    assert expected["index"].tolist() == [1, 2, 2, 5, 5, 7, 8, 8, 10, 11, 11]
    noise = (
        expected["x"][:, 0]
        - 100
        - expected["index"]
        - torch.tensor([0, 0, 1, 0, 1, 0, 0, 1, 0, 0, 1]) / 10
    )
    assert len(set(noise.tolist())) == 11
    assert 0 < noise.min() < noise.max() < 1
    for split in ("packed", "keep", "copies", "lambda", "none=0.5,copies=0.5"):
        store = ppa.build(pipeline, split, split=split)
        assert same(only_batch(pipeline, store, with_index=True, workers=3), expected)


def test_a_filter_gives_the_same_order_online_and_offline():
    pipeline = numbers(Python(lambda x: x[0] % 3 > 0, kind="filter"), count=30)
    store = ppa.build(pipeline, "store", split="lambda")
    online, stored = (list(ppa.Loader(pipeline, it, batch_size=6)) for it in (None, store))
    assert [len(batch["x"]) for batch in online] == [6, 6, 6, 2]
    assert same(online, stored)


def test_an_unknown_count_is_refused_naming_the_split_that_fixes_it():
    pipeline = numbers(Python(copies, kind="expand"))
    for ask in (
        lambda: len(ppa.Loader(pipeline)),
        lambda: ppa.Dataset(pipeline),
        lambda: ppa.Loader(pipeline, world_size=2),
    ):
        with pytest.raises(ppa.InputError, match='split="copies"'):
            ask()
    shares = [only_batch(pipeline, rank=rank, world_size=2, even=False)["x"] for rank in (0, 1)]
    assert (
        sum(map(len, shares))
        == 12
        == len(ppa.Dataset(pipeline, ppa.build(pipeline, "s", split="copies")))
    )


@pytest.mark.parametrize("taken", [1, 2, 4])
def test_a_state_resumes_in_the_middle_of_an_expansion(taken):
    pipeline = numbers(Python(lambda x: [x + n / 10 for n in range(5)], kind="expand"), count=4)
    expected, stopped = list(ppa.Loader(pipeline, batch_size=3)), ppa.Loader(pipeline, batch_size=3)
    got = [batch for _, batch in zip(range(taken), stopped, strict=False)]
    resumed = ppa.Loader(pipeline, batch_size=3, workers=1)
    resumed.load_state_dict(stopped.state_dict())
    assert same([*got, *resumed], expected)


def test_a_stage_on_several_fields_moves_an_image_with_its_mask(photos):
    def with_mask(image, label):
        return {"image": image, "mask": image[:, :, 0] > 100, "label": label + 10}

    def shift(image, mask):
        by = np.random.randint(9)
        return np.roll(image, by, 1), np.roll(mask, by, 1)

    stages = [Python(with_mask, fields=["image", "label"]), Python(shift, fields=["image", "mask"])]
    pipeline = pipeline_on(photos, ["decode_image", *stages])
    batch = only_batch(pipeline)
    assert torch.equal(batch["mask"], batch["image"][..., 0] > 100)
    assert sorted(set(batch["label"].tolist())) == [10, 11, 12]
    assert batch["mask_length"].shape == (24, 2)
    assert same(only_batch(pipeline, ppa.build(pipeline, "store", split="with_mask")), batch)


def test_a_stage_that_writes_to_its_input_or_reuses_its_output_harms_nothing():
    buffer = np.zeros(3)

    def careless(x):
        x += 1
        buffer[:] = x
        return buffer

    pipeline = numbers(careless)
    for store in (None, ppa.build(pipeline, "store", split="packed")):
        loader = ppa.Loader(pipeline, store, shuffle=False, cache="memory", workers=1)
        assert [epoch_of(loader, "x")[:, 0].tolist() for _ in range(2)] == [list(range(1, 13))] * 2


class Holder:
    def __init__(self, generator, draw):
        self.generator, self.draw = generator, draw

    def __call__(self, x):
        return x + self.draw(self.generator)


SEEDABLE = {
    "Python's global": lambda x: x + random.random(),
    "NumPy's global": lambda x: x + np.random.rand(),
    "torch's global": lambda x: x + torch.rand(1).item(),
    "holds": Holder(np.random.default_rng(0), lambda it: it.random()),
    "it holds": Holder(random.Random(0), lambda it: it.random()),
    "that it holds": Holder(torch.Generator(), lambda it: torch.rand(1, generator=it).item()),
}


@pytest.mark.slow
@pytest.mark.parametrize("evidence", SEEDABLE)
def test_undeclared_randomness_is_found_and_then_depends_only_on_the_seed(evidence):
    pipeline = numbers(Python(SEEDABLE[evidence], name="jitter"))
    with pytest.raises(ppa.InputError, match=f"would freeze jitter .it draws from .*{evidence}"):
        ppa.build(pipeline, "store", split="jitter")
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    loader, dataset = ppa.Loader(pipeline, shuffle=False, workers=1), ppa.Dataset(pipeline)
    first, second = epoch_of(loader, "x"), epoch_of(loader, "x")
    assert len({*(first[:, 0] % 1), *(second[:, 0] % 1)}) == 24
    store = ppa.build(pipeline, "store", split="packed")
    assert np.array_equal(only_batch(pipeline, store, workers=3)["x"], first)
    assert [dataset[5]["x"][0] for _ in range(2)] == [first[5, 0], second[5, 0]]
    assert states == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )
    with pytest.raises(ppa.InputError, match='executor="processes"'):
        ppa.Loader(pipeline, store, executor="threads")


def test_a_transform_that_fires_two_times_in_a_hundred_is_caught():
    seeds = iter(
        range(10**6)
    )  # stands in for the system's entropy, so that this test is repeatable

    def watched(x):
        return -x - 1 if random.random() < 0.02 else x

    def out_of_reach(x):
        return -x - 1 if np.random.default_rng(next(seeds)).random() < 0.02 else x

    assert reasons(numbers(watched))[0] == ["watched"]
    frozen, notes = reasons(numbers(out_of_reach))
    assert frozen == ["out_of_reach"]
    assert "no run can be repeated bit for bit" in notes


def test_a_draw_on_a_sample_that_was_not_inspected_stops_the_build():
    pipeline = numbers(lambda x: x + random.random() if x[0] == 777 else x, count=1000)
    assert reasons(pipeline)[0] == []
    with pytest.raises(ppa.InputError, match="lambda drew from Python's global generator"):
        ppa.build(pipeline, "store", split="lambda")


def test_the_user_has_the_last_word_on_randomness():
    assert reasons(numbers(Python(np.sqrt, random=True)))[0] == ["sqrt"]
    fixed = numbers(Python(lambda x: x + random.random(), random=False))
    assert same(
        only_batch(fixed, ppa.build(fixed, "store", split="lambda")), only_batch(fixed, seed=7)
    )


def test_a_value_that_cannot_be_stored_rules_out_only_its_own_split():
    assert reasons(numbers(Python(lambda x: {x[0]}, name="a_set"), Python(max)))[0] == ["a_set"]


def test_an_exception_shows_the_sample_the_stage_and_the_users_traceback(photos):
    def helper(image):
        return 1 // (len(image) - 48)

    pipeline = pipeline_on(
        photos, ["decode_image", Python(lambda image: helper(image), name="mine")]
    )
    with pytest.raises(ppa.SampleError) as caught:
        only_batch(pipeline)
    message = str(caught.value)
    assert "cat/000.jpg: mine failed: ZeroDivisionError" in message
    assert "in helper\n    return 1 // (len(image) - 48)" in message
    assert f"ppa{os.sep}engine" not in message


OPS = """
import helpers
GAIN = 2

def scale(image, by):
    '''Brightens.'''
    return helpers.clip(image * by * GAIN)

def online(image):
    return image + 1
"""
SPEC = """
source: {path: %s}
stages:
  - decode_image
  - python: {call: "ops.py:scale", by: 1.5}
  - python: {call: "ops.py:online"}
"""


@pytest.mark.parametrize(
    ("file", "old", "new", "change"),
    [
        ("ops.py", "image + 1", "image + 2", None),
        ("ops.py", "'''Brightens.'''", "'''Other words.'''\n    # and a comment\n", None),
        ("ops.py", "by * GAIN", "by + GAIN", "scale has changed since it was built, in: scale"),
        ("ops.py", "GAIN = 2", "GAIN = 3", "in: GAIN"),
        ("helpers.py", "255", "99", "in: clip"),
        ("spec.yaml", "1.5", "1.6", '"by": 1.6'),
    ],
)
def test_a_store_is_stale_when_what_it_depends_on_changes(tmp_path, photos, file, old, new, change):
    (tmp_path / "ops.py").write_text(OPS)
    (tmp_path / "helpers.py").write_text("def clip(x): return x.clip(0, 255)")
    (tmp_path / "spec.yaml").write_text(SPEC % photos)
    sys.modules.pop("helpers", None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        ppa.build(ppa.load("spec.yaml"), "store", split="scale")
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    command = [sys.executable, "-B", "-m", "ppa", "verify", "store", "--spec", "spec.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == (2 if change else 0), done.stderr
    assert (change or "") in done.stderr


def test_a_fingerprint_is_the_same_whatever_the_hash_seed(tmp_path):
    code = (
        "import ppa; words = {'a', 'b', 'c'}\n"
        "stage = ppa.Python(lambda x, also: x in words | {'d', 'e'}, also=frozenset('xyz'))\n"
        "print(ppa.Pipeline(source={'path': '.'}, stages=[stage]).fingerprint())"
    )
    environments = ({**os.environ, "PYTHONHASHSEED": seed} for seed in "12")
    assert (
        len(
            {subprocess.check_output([sys.executable, "-c", code], env=env) for env in environments}
        )
        == 1
    )


def fingerprint_of(script):
    scope = {"__name__": "__main__"}
    exec(compile(script, "train.py", "exec"), scope)
    return ppa.Pipeline(source={"path": "."}, stages=[scope["stage"]]).fingerprint()


@pytest.mark.parametrize(
    ("script", "old", "new", "changes"),
    [
        ("class Cfg: size = 1\nstage = lambda x: x[: Cfg.size]", "1", "2", True),
        ("stage = lambda x: x.clip(min=0)", "min", "max", True),
        (
            "import numpy; a = numpy.load('a.npy', 'r')[0:2]\nstage = lambda x: a",
            "0:2",
            "2:4",
            True,
        ),
        (
            "import logging; log = logging.getLogger('a')\nstage = lambda x: log",
            "'a'",
            "'b'",
            False,
        ),
        (
            "class S:\n def __init__(s): [1]\n def __call__(s, x): 0\nstage = S()",
            "[1]",
            "[2]",
            False,
        ),
        ("class S:\n def __init__(s): [1]\nstage = lambda x: S()", "[1]", "[2]", True),
    ],
)
def test_a_fingerprint_changes_just_when_the_result_may(script, old, new, changes):
    np.save("a.npy", np.arange(9))
    assert (fingerprint_of(script) != fingerprint_of(script.replace(old, new))) == changes


def test_code_that_is_shipped_again_replaces_what_a_worker_has_imported():
    def on_a_worker():
        seen = []
        for text in (b"VALUE = 1", b"VALUE = 22"):
            make_importable({"shipped": {"shipped.py": text}})
            seen.append(importlib.import_module("shipped").VALUE)
        return seen

    assert run_in_subprocess(on_a_worker) == [1, 22]
