import pickle
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppa
from conftest import ROOT, STAGES
from ppa.pipeline.splits import splits_of
from ppa.pipeline.strategy import parse_shares

SPEC = """\
name: images
source: {type: files, path: photos, field: image, labels: folders}
stages:
  - decode_image
  - resize: {size: 256}
  - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  - random_crop: {size: 224}
  - random_flip
"""


def load(tmp_path, text, name="images.yaml"):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return ppa.load(path)


def test_yaml_and_python_give_the_same_frozen_value(tmp_path):
    written = ppa.Pipeline(
        name="images",
        source=ppa.Files(path=tmp_path / "photos", labels="folders"),
        stages=[
            ppa.DecodeImage(),
            ppa.Resize(size=256),
            ppa.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225]),
            ppa.RandomCrop(size=224),
            ppa.RandomFlip(),
        ],
    )
    loaded = load(tmp_path, SPEC)
    assert loaded == written == ppa.Pipeline(**loaded.to_dict())
    assert pickle.loads(pickle.dumps(loaded)) == loaded
    assert hash(loaded) == hash(written)
    with pytest.raises(AttributeError):
        loaded.name = "other"


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + SPEC.encode(),
        SPEC.replace("\n", "\r\n").encode(),
        SPEC.encode("utf-16"),
        f"---\n{SPEC}\n\n".encode(),
    ],
    ids=["bom", "crlf", "utf16", "marker"],
)
def test_a_spec_reads_the_same_however_it_was_saved(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, SPEC)


def test_paths_are_relative_to_the_spec_and_data_to_the_caller(tmp_path):
    pipeline = load(tmp_path, SPEC, "mes données/images.yaml")
    assert pipeline.source.path == str(tmp_path / "mes données" / "photos")
    assert ppa.load("mes données/images.yaml", "other").source.path == str(tmp_path / "other")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "resize:",
            "rezise:",
            r'images.yaml:5: stage "rezise" is not known. Did you mean "resize"',
        ),
        ("{size: 256}", "{sise: 256}", r':5: resize: option "sise" .* Did you mean "size"'),
        ("{size: 256}", "{size: 0}", r':5: resize: option "size" must be .*, not 0'),
        ("{size: 256}", "{size: true}", r':5: resize: option "size" must be'),
        ("{size: 256}", "256", r":5: resize: name each option, as in resize: \{size: 256\}"),
        ("{size: 256}", "{size: 1, size: 2}", r':5: .*"size" is given twice'),
        (": {size: 224}", "", r':7: random_crop: option "size" is missing'),
        ("  - decode_image\n", "", r":4: resize needs 8-bit pixels, but gets encoded bytes"),
        ("random_flip", "grayscale", r":8: grayscale needs 8-bit pixels.* before normalize"),
        ("random_flip", "random_crop: {size: 8}", r':8: "random_crop" already names an earlier'),
        ("{size: 256}", "{size: [100, 300]}", r":7: random_crop takes 224 pixels .* only 100"),
        ("0.485, ", "", r':6: normalize: "mean" has 2 numbers'),
        ("stages:", "stage:", r':3: key "stage" is not known. Did you mean "stages"'),
        ("type: files", "type: file", r':2: source type "file" .* Did you mean "files"'),
        ("  - resize", "\t- resize", r":5: .*indent with spaces"),
        (SPEC, "", r":1: a spec has a source and stages"),
        ("images", "!!python/object/apply:os.getpid []", r":1: this is not a valid spec"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, old, new, message):
    with pytest.raises(ppa.SpecError, match=message):
        load(tmp_path, SPEC.replace(old, new, 1))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("#" * 300_000, "256 KiB"),
        ("[" * 100_000, "20 levels"),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12)),
            "10,000 values",
        ),
        ("a: &a [*a]", "contains it"),
    ],
    ids=["size", "nesting", "aliases", "cycle"],
)
def test_a_spec_past_a_limit_is_refused(tmp_path, text, limit):
    with pytest.raises(ppa.SpecError, match=limit):
        load(tmp_path, text)


@given(
    st.integers(0, len(SPEC) - 1), st.integers(0, 6), st.text(":-[]{},&*!'\" \n01a.", max_size=3)
)
def test_any_slip_of_the_keyboard_loads_or_is_a_spec_error(tmp_path, place, cut, typed):
    try:
        outcome = load(tmp_path, SPEC[:place] + typed + SPEC[place + cut :])
    except ppa.SpecError as error:
        outcome = str(error)
    assert isinstance(outcome, ppa.Pipeline) or "images.yaml" in outcome


def test_a_fingerprint_follows_only_what_decides_the_stored_values(tmp_path):
    pipeline = load(tmp_path, SPEC)
    assert pipeline.fingerprint(2) == pipeline.with_data("elsewhere").fingerprint(2)
    assert pipeline.fingerprint(2) == load(tmp_path, SPEC.replace("224}", "200}")).fingerprint(2)
    assert pipeline.fingerprint(2) != load(tmp_path, SPEC.replace("256", "255")).fingerprint(2)
    spelt_out = SPEC.replace("256}", "256, interpolation: bilinear, name: shrink}")
    assert pipeline.fingerprint() == load(tmp_path, spelt_out).fingerprint()


def test_a_fingerprint_is_the_same_in_another_process():
    spec = ROOT / "pipelines" / "images.yaml"
    code = f"import ppa; print(ppa.load({str(spec)!r}).fingerprint())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        ppa.load(spec).fingerprint()
    ]


def test_every_split_after_a_random_stage_has_an_objection():
    splits = splits_of(ppa.Pipeline(source={"path": "."}, stages=STAGES))
    assert [(split.name, split.freezes) for split in splits] == [
        ("none", None),
        ("packed", None),
        ("decode_image", None),
        ("resize", None),
        ("normalize", None),
        ("random_crop", "random_crop"),
        ("random_flip", "random_crop"),
    ]


def test_a_mix_is_read_in_the_order_of_the_pipeline():
    names = ["none", "packed", "resize"]
    assert parse_shares("resize=0.6, packed=0.4", names) == (("packed", 0.4), ("resize", 0.6))
    assert parse_shares("resize=1,none=0", names) == (("resize", 1.0),)


@pytest.mark.parametrize(
    "mix", ["packed=0.5", "packed=x,resize=1", "packed=-1,resize=2", "resize=.5,resize=.5", "rez=1"]
)
def test_a_bad_mix_is_refused(mix):
    with pytest.raises(ppa.InputError, match="split"):
        parse_shares(mix, ["none", "packed", "resize"])
