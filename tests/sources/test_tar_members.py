"""Each member of a tar file is delivered once, or named in an error."""

import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppa
from conftest import only_batch
from ppa.sources.dispatch import list_source
from tar_files import on_tar, tar_values, write_tar

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]


SIX = {f"{n}.bin": b"%d" % n * 300 * (n + 1) for n in range(6)}


def header_offsets(path):
    with tarfile.open(path) as tar:
        return [member.offset for member in tar]


@given(st.sampled_from(FORMATS), st.integers(0, 5), st.integers(0, 511), st.integers(0, 7))
def test_a_flipped_bit_in_a_header_loses_no_member(kind, member, byte, bit):
    data = bytearray((path := write_tar("a.tar", SIX, kind)).read_bytes())
    data[header_offsets(path)[member] + byte] ^= 1 << bit
    path.write_bytes(data)
    try:
        outcome = len(list_source(on_tar(path)))
    except ppa.InputError as error:
        outcome = str(error)
    in_checksum = byte in range(148, 156)  # whose padding may change to no effect
    assert "a.tar is not a whole" in str(outcome) or (in_checksum and outcome == 6)


@pytest.mark.parametrize("member", [1, 5])
@pytest.mark.parametrize("damage", ["cut", "cut inside", "zeroed header", "zeroed to the end"])
def test_a_tar_file_that_lost_members_is_named(damage, member):
    path = write_tar("a.tar", SIX | {"6.bin": b"6" * 30_000})
    data, at = path.read_bytes(), header_offsets(path)[member]
    damaged = {
        "cut": data[:at],
        "cut inside": data[: at + 600],
        "zeroed header": data[:at] + bytes(512) + data[at + 512 :],
        "zeroed to the end": data[:at].ljust(len(data), b"\0"),
    }
    path.write_bytes(damaged[damage])
    with pytest.raises(ppa.InputError, match=r"a\.tar is not a whole"):
        tar_values(path)


def test_files_joined_with_cat_are_named():
    Path("both.tar").write_bytes(write_tar("a.tar", SIX).read_bytes() * 2)
    with pytest.raises(ppa.InputError, match="joined with cat"):
        tar_values("both.tar")


def gnu_tar(*arguments):
    version = subprocess.run(["tar", "--version"], capture_output=True).stdout
    if b"GNU tar" not in version:
        pytest.skip("needs GNU tar")
    subprocess.run(["tar", *arguments], check=True)


@pytest.mark.parametrize("options", ["--format=gnu", "--format=posix", "-b1", "-b2048"])
def test_what_gnu_tar_links_and_joins_is_what_it_unpacks(options):
    os.makedirs(folder := "d/" + "long" * 30)
    Path(folder, "0.bin").write_bytes(b"zero")
    Path("d/1.bin").write_bytes(b"one")
    os.link("d/1.bin", "d/2.bin")
    os.symlink("4.bin", "d/3.bin")
    os.symlink("short/0.bin", "d/4.bin")
    os.symlink("long" * 30, "d/short")
    gnu_tar(options, "--sort=name", "-cf", "a.tar", "d")
    assert tar_values("a.tar") == [b"one", b"one", b"zero", b"zero", b"zero"]
    if options.startswith("--format"):
        Path("5.bin").write_bytes(b"five")
        gnu_tar(options, "-cf", "b.tar", "5.bin")
        gnu_tar("--concatenate", "-f", "a.tar", "b.tar")
        assert tar_values("a.tar")[4:] == [b"zero", b"five"]


def test_a_linked_label_is_its_targets():
    members = {"0.bin": b"a", "0.cls": b"7", "1.bin": b"b", "1.cls": (tarfile.LNKTYPE, "0.cls")}
    assert only_batch(on_tar(write_tar("a.tar", members), labels="cls"))["label"].tolist() == [7, 7]


@pytest.mark.parametrize(
    ("name", "member", "fault"),
    [
        ("9.bin", (tarfile.SYMTYPE, "/data/9.bin"), "is a link to /data/9.bin"),
        ("9.bin", (tarfile.SYMTYPE, "9.bin"), "is a link to 9.bin"),
        ("9.bin", (tarfile.LNKTYPE, "gone.bin"), "is a link to gone.bin"),
        ("more", (tarfile.SYMTYPE, "../more"), "is a link to ../more"),
        ("9.bin", (tarfile.FIFOTYPE, ""), "is not a regular file"),
        ("9.txt", b"caption", "has no .bin"),
    ],
)
def test_a_member_without_contents_is_named(name, member, fault):
    with pytest.raises(ppa.InputError, match=rf"a.tar/{name.removesuffix('.txt')} {fault}"):
        tar_values(write_tar("a.tar", SIX | {name: member}))


def test_a_sparse_member_is_named():
    with open("0.bin", "wb") as file:
        file.seek(2**20)
        file.write(b"end")
    gnu_tar("--sparse", "--hole-detection=raw", "-cf", "a.tar", "0.bin")
    if os.path.getsize("a.tar") > 2**20:
        pytest.skip("needs a file system with holes")
    with pytest.raises(ppa.InputError, match=r"0\.bin is stored with holes"):
        tar_values("a.tar")


def test_members_of_one_name_are_each_a_sample_with_a_key_of_its_own():
    path = write_tar("a.tar", [("a.bin", b"1"), ("a.bin", b"2"), ("a#2.bin", b"3")])
    assert tar_values(path) == [b"1", b"2", b"3"]
    assert len(set(list_source(on_tar(path)).catalog.ids)) == 3


def test_a_compressed_shard_needs_a_store_unless_it_has_been_unpacked():
    os.mkdir("set")
    write_tar("set/0.tar", SIX)
    shutil.make_archive("set/1", "xztar", "set", "0.tar")
    with pytest.raises(ppa.InputError, match=r"1\.tar\.xz is compressed.*Build a store"):
        tar_values("set")
    write_tar("set/1.tar", SIX)
    assert tar_values("set") == [*SIX.values()] * 2


@pytest.mark.parametrize("executor", ["threads", "processes"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_tar_file_that_is_replaced_under_a_loader_is_named(executor, in_place):
    os.utime(write_tar("a.tar", {"0.bin": b"a", "1.bin": b"b"}), (1e9, 1e9))
    with ppa.Loader(on_tar("a.tar"), executor=executor) as loader:
        assert len(list(loader)) == 1
        new = write_tar("a.tar" if in_place else "new", {"1.bin": b"b", "0.bin": b"a"})
        os.utime(new, (1e9, 1e9))
        os.replace(new, "a.tar")
        with pytest.raises(ppa.ReadError, match=r"a\.tar has changed since it was listed"):
            [list(loader) for _ in range(20)]  # some epochs may have been read ahead


@pytest.mark.slow
def test_a_tar_file_that_is_replaced_at_its_url_is_named(s3):
    os.mkdir("set")
    write_tar("set/a.tar", {"0.bin": b"a", "1.bin": b"b", "2.bin": (tarfile.LNKTYPE, "0.bin")})
    with ppa.Loader(on_tar(s3.upload("set", "set")), shuffle=False) as loader:
        assert [batch["image"] for batch in loader] == [[b"a", b"b", b"a"]]
        write_tar("set/a.tar", {"1.bin": b"b", "0.bin": b"a"})
        s3.upload("set", "set")
        with pytest.raises(ppa.ReadError, match=r"a\.tar has changed since it was listed"):
            [list(loader) for _ in range(20)]
