import inspect
import os

import pytest
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import CenterCrop, Compose, ToTensor

import ppa
from conftest import SPLITS
from ppa.cli.main import run_command


class ParsedError(ppa.Error):
    """Ends a profile once its options are parsed."""


@pytest.fixture
def parsed(monkeypatch):
    """The options of each profile that is started."""

    def stop(pipeline, options, *_, **__):
        found.append(options)
        raise ParsedError

    found = []
    monkeypatch.setattr("ppa.profiling.profile.run_profile", stop)
    monkeypatch.setattr("ppa.machine.usable_cpus", lambda: 6)
    monkeypatch.setattr("ppa.machine.can_pin", lambda: True)
    return found


def test_the_defaults_are_those_of_the_manual(pipeline, parsed, monkeypatch):
    monkeypatch.setattr(ppa, "load", lambda *_, **__: pipeline, raising=False)
    with pytest.raises(ParsedError):
        ppa.profile(pipeline)
    run_command(["profile", "spec.yaml"])
    options, from_flags = parsed
    assert options == from_flags
    assert (options.budget_s, options.batch_size, options.seed) == (60, 64, 0)
    assert (options.workers, options.cache) == ((1, 2, 4, 6), ("cold", "warm"))
    assert (options.scratch, options.shard_sizes) == (os.getcwd(), (256 * 2**20,))
    assert options.splits == (*SPLITS, "random_crop", "random_flip")
    assert (options.given, options.allow_lossy, options.disk_bytes_per_s) == ((), False, None)


def test_every_flag_reaches_the_profile(pipeline, parsed, monkeypatch):
    monkeypatch.setattr(ppa, "load", lambda *_, **__: pipeline, raising=False)
    run_command(
        [
            *("profile", "spec.yaml", "--samples=1e2", "--budget=2min", "--batch-size=8"),
            *("--splits=random_crop,none", "--codecs=lz4", "--workers=3,1", "--cache=memory"),
            *("--executors=processes", "--shard-sizes=1kB,2kB", "--shuffles=block", "--cpus=2"),
            *("--disk=hdd", "--scratch=/elsewhere", "--allow-frozen", "--rewrites=jpeg75"),
            "--seed=7",
        ]
    )
    assert vars(*parsed) == {
        "samples": 100,
        "budget_s": 120,
        "batch_size": 8,
        "seed": 7,
        "scratch": "/elsewhere",
        "splits": ("none", "random_crop"),
        "codecs": ("lz4",),
        "cache": ("memory",),
        "workers": (3, 1),
        "executors": ("processes",),
        "shard_sizes": (1000, 2000),
        "shuffles": ("block",),
        "given": ("codecs", "cache", "workers", "executors", "splits"),
        "allow_frozen": True,
        "allow_lossy": True,
        "rewrites": ("jpeg75",),
        "cpus": 2,
        "disk_bytes_per_s": 180e6,
        "iops": 150,
        "swap": True,
        "own_workers": None,
        "inline": False,
    }


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ({"batch_size": 2.5}, "`batch_size` must be a whole number"),
        ({"budget": None}, "`budget` takes"),
        ({"seed": -1}, "`seed` must be a whole number of at least 0"),
        ({"workers": "1,2000"}, "`workers` takes at most 1024"),
        ({"shard_sizes": ""}, "`shard_sizes` is empty"),
        ({"codecs": "lz5"}, 'Did you mean "lz4"'),
        ({"cpus": 4096}, r"ppa.recommend\(cpus=4096"),
    ],
)
def test_a_bad_value_is_refused_by_its_flag(pipeline, argument, message):
    with pytest.raises(ppa.InputError, match=message):
        ppa.profile(pipeline, **argument)


def test_the_signature_shows_plain_types_and_defaults():
    assert "seed: int = 0" in str(inspect.signature(ppa.profile))
    with pytest.raises(TypeError, match="bugdet"):
        ppa.profile("spec.yaml", bugdet="1s")


@pytest.mark.parametrize(("given", "expected"), [(None, 5), (7, 7)])
def test_the_batch_size_is_the_dataloaders_unless_one_is_given(photos, parsed, given, expected):
    loader = DataLoader(ImageFolder(photos, Compose([CenterCrop(8), ToTensor()])), 5)
    with pytest.raises(ParsedError):
        ppa.profile(ppa.from_torch(loader, quiet=True), batch_size=given)
    assert parsed[0].batch_size == expected
