"""Walking a folder: through links, round loops, and past pipes and stores."""

import os
import subprocess
from pathlib import Path

import pytest

import ppa
from conftest import pipeline_on, write_photos
from ppa.sources.dispatch import list_source
from source_checks import (
    keys,
    listing_of,
    touch,
)


@pytest.mark.parametrize("pattern", ["", "/**/*.png", "/**", "/*/**/*"])
def test_a_link_to_a_folder_above_is_not_followed(pattern):
    touch("set/train/cat/1.png", "set/val/cat/2.png", "far/dog/3.png", "far/other/4.png")
    for link, target in {"cat/up": "..", "cat/top": "../..", "cat/here": "."}.items():
        os.symlink(target, f"set/train/{link}")
    os.symlink("../../far/dog", "set/train/dog")
    os.symlink("..", "far/dog/up")
    assert keys(f"set/train{pattern}") == ["cat/1.png", "dog/3.png"]


def test_a_folder_that_is_reached_twice_is_named():
    touch("set/v2/1.png")
    os.symlink("v2", "set/latest")
    with pytest.raises(ppa.InputError, match=r"latest/ and .*v2/ are one folder"):
        keys("set")
    assert keys("set/v*/*") == ["v2/1.png"]


def test_links_that_double_at_every_level_are_walked_once():
    touch("set/1.png", "set/30/notes.txt")
    for level in range(30):
        os.mkdir(f"set/{level}")
        for name in "ab":
            os.symlink(Path(f"set/{level + 1}").absolute(), f"set/{level}/{name}")
    assert keys("set") == ["1.png"]


@pytest.mark.parametrize("link", ["cat/2.png", "dog", "St. Bernard", "cat/more"])
@pytest.mark.parametrize("pattern", ["", "/**/*.png"])
def test_a_broken_link_that_may_stand_for_samples_is_named(link, pattern):
    touch("set/cat/1.png")
    os.symlink("/nowhere/gone", f"set/{link}")
    with pytest.raises(ppa.InputError, match=f"{link} is a link to /nowhere/gone"):
        keys(f"set{pattern}")


def test_a_broken_link_to_a_tar_file_is_named():
    touch("set/0.tar")
    os.symlink("gone.tar", "set/1.tar")
    with pytest.raises(ppa.InputError, match=r"1.tar is a link to gone.tar"):
        list_source(ppa.Pipeline(source=ppa.WebDataset(path="set/*.tar"), stages=[]))


def test_names_that_stand_for_no_sample_are_passed_over():
    touch("set/cat/1.png")
    for link in ("cat/notes.txt", ".lock"):
        os.symlink("gone", f"set/{link}")
    os.mkfifo("set/cat/pipe.png")
    listing = listing_of("set")
    assert len(listing) == 1
    assert "Ignored 1 file with no data, such as cat/pipe.png." in listing.notes


def test_folders_may_be_nested_deeper_than_python_recurses():
    deep = "deep"
    try:
        for _ in range(1200):
            os.mkdir(deep)
            deep += "/a"
        Path(f"{deep}.png").touch()
        assert keys("deep") == keys("deep/**/*.png") == [f"{deep[5:]}.png"]
    finally:
        subprocess.run(["rm", "-rf", "deep"], check=True)


@pytest.mark.parametrize("out", ["store", "cache/store", "cache/a/b", "cat/store"])
def test_a_store_inside_the_source_changes_nothing(out, tmp_path):
    folder = write_photos(tmp_path / "photos", 6)
    paths = [folder, folder / "**"]

    def digests():
        every_file = (ppa.Pipeline(source=pipeline_on(it).source, stages=[]) for it in paths)
        return [list_source(pipeline).digest() for pipeline in every_file]

    before = digests()
    ppa.build(pipeline_on(folder), folder / out, split="packed")
    assert digests() == before
    (folder / out / ".ppa-store").unlink()  # as by a copy that leaves out hidden files
    assert digests() == before
