"""Advice fits one screen, whatever the pipeline and the findings, and loses nothing to act on."""

import json
import random
import re
from dataclasses import replace

import pytest

import ppa
from conftest import ROOT, ok
from planted import SPLITS, plant
from ppa.errors import SampleError
from ppa.profiling.findings import judge_samples
from ppa.results.records import BatchStageRecord, Finding, StageRecord
from ppa.wording import audience

QUESTIONS = [{}, {"cpus": 16, "disk": "gp3", "dataset_size": 10**6}, {"target": 10**6, "mix": True}]
BAD_FILES = [
    SampleError(f"{'folder/' * 6}{n}.jpg", "decode_image", "it ends early") for n in range(9)
]
DIFF = "\n".join(f"+    line {number}" for number in range(30))
TO_ACT_ON = [
    judge_samples(BAD_FILES, 500),
    Finding(
        "hidden_randomness", "fired", "jitter is random: it draws. " * 20, "So it stays online."
    ),
    Finding("unseeded", "fired", "noise varies. " * 20, "Let it draw from rng."),
    Finding("a_later_rule", "fired", "宽字符 " * 60, "Mend it."),
    Finding("split_change", "fired", "Its items are random. This change lets it split:", DIFF),
]
DOUBTS = [
    Finding(rule, "fired", f"The {rule} is in doubt. " * 6, "Profile again.")
    for rule in ("noise", "budget", "sample_size", "cold_cache", "warm_cache")
]
LINES = Finding("lines", "passed", "\n".join(["Where __getitem__ spends 4 ms:", *["x" * 90] * 7]))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    db = tmp_path_factory.mktemp("so-long-a-path-that-commands-wrap") / "ppa.duckdb"
    return plant(db, {"original": (-2, 100_000, 4000, 0), **SPLITS}, more=TO_ACT_ON[:2])


def rows_of(text):
    """The text as a terminal 100 wide shows it, where a Chinese character takes two columns."""
    lines = ["".join(f"{it}_" if it >= "一" else it for it in line) for line in text.splitlines()]
    return [line[at : at + 100] for line in lines for at in range(0, len(line) or 1, 100)]


def assert_one_screen(text):
    assert len(rows_of(text)) <= 25
    assert [row.split()[0] for row in rows_of(text)[:3]] == ["Slow:", "Do:", "Gain:"]
    assert "Next:" in text


@pytest.mark.parametrize("spec", sorted((ROOT / "pipelines").iterdir()), ids=lambda it: it.stem)
def test_every_shipped_kind_of_pipeline_fits(run, spec, monkeypatch):
    monkeypatch.setattr(audience, "on_command_line", True)
    pipeline, draw = ppa.load(spec), random.Random(spec.name)
    stages = [
        StageRecord(n, it.name, pipeline.work_of(it), False, draw.uniform(1, 900), 1e5, "")
        for n, it in enumerate(pipeline.stages, start=1)
    ]
    batched = [BatchStageRecord(0, it.name, "augment", 500, 0) for it in pipeline.batch_stages]
    about = replace(run.about, spec=json.dumps(pipeline.to_dict()), spec_path=str(spec))
    own = replace(run, about=about, stages=[run.stages[0], *stages], batch_stages=batched)
    for question in QUESTIONS:
        assert_one_screen(str(ppa.recommend(own, **question)))


@pytest.mark.parametrize("seed", range(12))
def test_any_findings_fit_and_those_to_act_on_keep_their_remedies(run, seed):
    draw = random.Random(seed)
    needed, doubts = draw.sample(TO_ACT_ON, seed % 6), draw.sample(DOUBTS, draw.randint(0, 5))
    found = [*needed, *doubts, *draw.choice([[], [LINES]])]
    advice = ppa.recommend(replace(run, findings=found), **draw.choice(QUESTIONS))
    text, whole = str(advice), advice.describe(verbose=True)
    assert_one_screen(text)
    for it in (finding.translated() for finding in needed):
        assert f"! {it.message[:20]}" in text
        assert ("The rest has a change" if it.remedy == DIFF else it.remedy) in text
    if not all(it.message[:20] in text for it in doubts):
        assert "more warning" in text
    for it in (finding.translated() for finding in found):
        assert it.message.strip() in whole
        assert (it.remedy or "") in whole


def test_a_dataset_that_cannot_be_stored_is_told_to_split(run):
    costs = [it for it in run.costs if it["split"] == "original"]
    lines = str(replace(run, costs=costs, findings=TO_ACT_ON[-1:])).splitlines()
    assert lines[1].startswith("Do: store nothing yet. Change the dataset so that it splits")
    assert lines[-1] == "  Change the dataset's code as suggested, and profile again."


def test_a_name_longer_than_a_line_leaves_the_lead_three_lines(run):
    stages = [replace(it, stage=it.stage * 20) for it in run.stages]
    assert_one_screen(str(replace(run, stages=stages)))


def test_the_command_prints_one_screen_and_verbose_the_rest(run):
    brief, whole = (ok("recommend", "--db", run.db, *flag) for flag in ([], ["--verbose"]))
    assert_one_screen(brief)
    assert brief.splitlines()[:3] == whole.splitlines()[:3] == str(run).splitlines()[:3]
    assert "9 of 500 samples failed" in brief
    assert "--on-error skip" in brief
    assert ["assuming:" in it for it in (brief, whole)] == [False, True]


def test_printing_a_run_without_advice_says_why(run):
    assert "holds no trial of ppa's loader" in str(replace(run, trials=[]))


def test_a_pipeline_that_packs_is_counted_in_documents_and_windows(run):
    about = replace(run.about, sampled=4, sampled_documents=900, outputs_per_sample=2.5)
    text = ppa.recommend(replace(run, about=about)).describe(verbose=True)
    assert "100,000 documents like the 900 profiled" in text
    assert "Each gives 2.5 packed windows" in text


@pytest.mark.parametrize(("profiled", "named"), [(64, []), (16, ["batch_size=16"])])
def test_the_suggested_loader_leaves_a_dataloaders_batches_and_order_alone(run, profiled, named):
    options = json.dumps(run.options | {"batch_size": profiled})
    advice = ppa.recommend(replace(run, about=replace(run.about, options=options)))
    (call,) = re.findall(r"ppa\.Loader\(.*", str(advice))
    assert re.findall(r"batch_size=\d+|shuffle=True", call) == named
