"""Which files a glob, a list or a range stands for."""

import glob
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppa
from ppa.sources.paths.search import FileSearch, root_of
from source_checks import (
    keys,
    touch,
)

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
        assert sorted(f"{root}/{key}" for key in FileSearch(path)) == sorted(expected)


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
