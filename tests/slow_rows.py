"""A dataset for the tests of `tune`. It waits as it reads, so a store wins on any machine."""

import contextlib
import functools
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

import ppa
from ppa import machine

BUDGET = "1s"


def write_rows(folder, count=24, first=0):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in range(first, first + count):
        np.save(Path(folder, f"{number:03d}.npy"), np.full(4, number, np.float32))
    return folder


def jitter(row):
    return row + torch.rand(4) / 2


class Rows:
    """Each item's whole part is its file's number."""

    def __init__(self, folder, transform=jitter):
        self.paths, self.transform = sorted(map(str, Path(folder).glob("*.npy"))), transform

    def __len__(self):
        return len(self.paths)

    def read(self, index):
        time.sleep(0.005)
        return torch.from_numpy(np.load(self.paths[index]))

    def __getitem__(self, index):
        return self.transform(self.read(index)), index


class InlineRows(Rows):
    """Nothing of it can be stored, and a DataLoader with many workers waits the least."""

    def __getitem__(self, index):
        time.sleep(0.025)
        return self.read(index) + torch.rand(4) / 2, index


class StreamedRows(IterableDataset):
    def __init__(self, folder):
        self.rows, self.transform = Rows(folder), jitter

    def __iter__(self):
        for index in range(len(self.rows)):
            yield self.transform(self.rows.read(index)), index


def tuned(dataset, store="store", loading=None, **options):
    loader = dataset
    if not isinstance(dataset, DataLoader):
        loader = DataLoader(dataset, **{"batch_size": 8, "shuffle": True, **(loading or {})})
    with machine.pin_to_cpus(2):
        return ppa.tune(loader, store, **{"budget": BUDGET, **options})


@functools.cache
def tuned_rows(parent):
    """A folder with `rows`, and the `store` that tuning them has made. Its paths are relative."""
    (folder := parent / "tuned-rows").mkdir()
    with contextlib.chdir(folder):
        tuned(Rows(write_rows("rows")), quiet=True).close()
    return folder


def numbers_in(loader):
    return [int(row[0]) for rows, _ in loader for row in rows]
