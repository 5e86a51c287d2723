"""Commands that are given a function of a training script, as people write those."""

from pathlib import Path

import pytest

from conftest import ok, run_ppa

SCRIPT = """
import argparse
import torch
from torch.utils.data import DataLoader, TensorDataset

def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("--samples", type=int, default=13)
    return parser.parse_args()

AT_IMPORT = parse()

def make_loader():
    assert parse() == AT_IMPORT
    return DataLoader(TensorDataset(torch.arange(parse().samples)), 4)

def as_tuple():
    return make_loader(), make_loader()

def as_dict():
    return {"train": make_loader().dataset, "val": make_loader().dataset}
"""


@pytest.fixture(autouse=True)
def _script(_in_a_folder_of_its_own):
    Path("train.py").write_text(SCRIPT)


def test_a_scripts_parser_gives_its_defaults_and_never_sees_ppas_arguments():
    assert "13 samples" in ok("check", "train.py:make_loader", "--samples", "2")


@pytest.mark.parametrize("kind", ["tuple", "dict"])
def test_a_function_that_returns_several_loaders_is_asked_for_one(kind):
    done = run_ppa("check", f"train.py:as_{kind}")
    assert done.returncode == 2
    assert f"a {kind} of datasets or DataLoaders, and ppa takes one" in done.stderr
