"""Which files a path stands for: globs, lists and ranges, through links and past stores."""

import glob
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppa
from conftest import pipeline_on, write_photos
from ppa.sources.catalog import iter_strings
from ppa.sources.dispatch import list_source
from ppa.sources.paths.search import find_files, root_of


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(b"x")


def listing_of(path, **options):
    source = ppa.Files(path=path, **options)
    return list_source(ppa.Pipeline(source=source, stages=["decode_image"]))


def keys(path, **options):
    return list(iter_strings(listing_of(path, **options).catalog.keys))


TREE = ["a/1.png", "a/10.png", "a/2.jpg", "a/deep/3.png", "b/1.png", "b/notes.txt", "c/07.png"]
PATTERNS = {
    "{a,b}": ["a/1.png", "a/10.png", "a/2.jpg", "a/deep/3.png", "b/1.png"],
    "{b..c}/*": ["b/1.png", "c/07.png"],
    "{a/deep,c}/*.png": ["a/deep/3.png", "c/07.png"],
    "{b,{c,b}}/*.png": ["b/1.png", "c/07.png"],
    "a/*.{png, jpg,webp}": ["1.png", "10.png", "2.jpg"],
    "a/{1..2}*": ["1.png", "10.png", "2.jpg"],
    "a/{10..1..9}.png": ["1.png", "10.png"],
    "*/{1..2}.{png,jpg}": ["a/1.png", "a/2.jpg", "b/1.png"],
    "*/{07..07}.png": ["c/07.png"],
    "**/**/3.png": ["a/deep/3.png"],
    "a/**.png": ["1.png", "10.png", "deep/3.png"],
    "*/deep": ["a/deep/3.png"],
    "[!a]/*.txt": ["b/notes.txt"],
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_gives_each_of_its_files_once(pattern):
    touch(*(f"set/{name}" for name in TREE))
    assert keys(f"set/{pattern}") == PATTERNS[pattern]


GAPS = {
    "a/{1..3}.png": "a/2.png",
    "a/{3..1}*": r"a/3\*",
    "*/{0..999999999}.png": r"\*/0.png",
    "a/{1..999999999}.png": "a/2.png",
    "{a,d}/*.png": r"d/\*.png",
    "b/{1,notes}.*": r"notes.\*",
    "{a..d}": "set/d",
}


@pytest.mark.parametrize("pattern", GAPS)
def test_a_gap_in_a_range_or_list_is_named(pattern):
    touch(*(f"set/{name}" for name in TREE))
    with pytest.raises(ppa.InputError, match=f"{GAPS[pattern]} does not exist"):
        keys(f"set/{pattern}")


@pytest.mark.slow
def test_a_url_gives_what_a_folder_gives(s3):
    touch(*(f"set/{name}" for name in TREE), "set/a/.hidden/1.png")
    touch("set/a/out/.ppa-store", "set/a/out/1.png")
    url = s3.upload("set", "set")
    for pattern, expected in PATTERNS.items():
        assert keys(f"{url}/{pattern}") == expected
    for pattern, gap in GAPS.items():
        with pytest.raises(ppa.InputError, match=f"{gap} does not exist|over 1,000,000 objects"):
            keys(f"{url}/{pattern}")


NAMES = st.sampled_from(["a", "b", "ab", "1", "12", ".h"])
SEGMENTS = st.sampled_from(["*", "**", "?", "a*", "*b", "[a1]", "[!a]*", "a", "1"])


@given(
    st.lists(st.lists(NAMES, min_size=1, max_size=4), min_size=1, max_size=12),
    st.lists(SEGMENTS, max_size=3),
    st.sampled_from(["*", "**", "*.x", "[a1]*", "?.x"]),
)
def test_wildcards_match_what_the_standard_library_matches(files, folders, last):
    shutil.rmtree("set", ignore_errors=True)
    touch(*(f"set/{'/'.join(parts)}.x" for parts in files))
    path = "/".join(["set", *folders, last])
    if os.path.isdir(root := root_of(path)):
        expected = set(filter(os.path.isfile, glob.glob(path, recursive=True)))
        assert sorted(f"{root}/{key}" for key in find_files(path)) == sorted(expected)


def test_patterns_past_the_limits_are_refused():
    touch("set/a.png")
    with pytest.raises(ppa.InputError, match="over 10,000 choices"):
        keys("set/" + "{a,b}" * 40)
    with pytest.raises(ppa.InputError, match="has to start a name"):
        keys("set/a**.png")


@pytest.mark.parametrize("name", ["a{1,2}", "a{1..2}", "a[1]", ".a"])
def test_a_file_or_folder_that_exists_is_no_pattern(name):
    touch(f"set/{name}.png", f"set/{name}/b.png", "set/a1.png", "set/a2.png")
    assert keys(f"set/{name}.png") == [f"{name}.png"]
    assert keys(f"set/{name}") == keys(f"set/{name}/*.png") == ["b.png"]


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


def test_an_empty_class_keeps_its_label_under_a_glob():
    touch("set/cat/1.png", "set/dog/.keep", "set/eel/1.png")
    for path in ("set", "set/*/*.png", "set/**"):
        assert listing_of(path, labels="folders").catalog.labels.tolist() == [0, 2]
    assert listing_of("set/[ce]*/*", labels="folders").catalog.labels.tolist() == [0, 1]


def test_many_samples_outside_the_class_folders_are_refused():
    touch("set/cover.png", "set/small/1.png", "set/small/2.png")
    assert len(keys("set", labels="folders")) == 2
    touch("set/1.png", "set/2.png")
    with pytest.raises(ppa.InputError, match=r"3 samples outside its class folders, such as 1.png"):
        keys("set", labels="folders")
    assert len(keys("set/*/**", labels="folders")) == 2


@pytest.mark.parametrize("out", ["bee", "bee/store"])
def test_no_store_is_built_where_it_would_hide_an_empty_class(out, tmp_path):
    folder = write_photos(tmp_path / "photos", 6)
    (folder / "bee").mkdir()
    with pytest.raises(ppa.InputError, match="bee is a class without samples"):
        ppa.build(pipeline_on(folder), folder / out, split="packed")
    assert not os.listdir(folder / "bee")
