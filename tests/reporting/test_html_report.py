"""The HTML report, as text and in a browser."""

import html
import json
import os
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import ppa
from conftest import ok, write_photos
from planted import plant
from training_jobs import record

CHARTS = ["splits", "time", "scaling", "codecs", "caches", "front", "epochs"]
HOSTILE = "</script><b>[red]'; drop table runs; --<!--"


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if not program:
        (pytest.fail if os.environ.get("PPA_NEEDS_BROWSER") else pytest.skip)("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a page offline. The test fails if it then logs anything or asks for anything."""
    context, complaints = browser.new_context(offline=True), []

    def visit(path, width=1200, scheme="light", drawn="#map .heatmap-label"):
        page, address = context.new_page(), path.resolve().as_uri()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda it: it.url == address or complaints.append(it.url))
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=scheme)
        page.goto(address)
        page.wait_for_selector(drawn)
        return page

    yield visit
    context.close()
    assert complaints == []


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    return ppa.report(plant(folder / "ppa.duckdb"), folder / "report.html")


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    """A real run, in which everything that a user names is hostile."""
    folder = tmp_path_factory.mktemp("profiled")
    photos = write_photos(folder / "photos", 60, classes=("<b>cat", "=1+1"))
    (photos / "<b>cat" / "<img src=x onerror=alert(1)>.jpg").write_bytes(b"not a photo")
    stages = ["decode_image", {"resize": {"size": 40, "name": HOSTILE}}, "random_flip"]
    stages.append({"random_crop": {"size": 32}})
    pipeline = ppa.Pipeline(
        name=HOSTILE, source={"path": photos, "labels": "folders"}, stages=stages
    )
    options = {"batch_size": 4, "scratch": folder, "db": folder / "ppa.duckdb", "quiet": True}
    return ppa.report(ppa.profile(pipeline, budget="4s", **options), folder / "report.html")


def embedded(report, name):
    return json.loads(re.search(rf'id="{name}">(.*?)</script>', report.path.read_text())[1])


def queries(report):
    found = re.findall(
        r'<section id="(\w+)"(?:(?!</section>).)*?<summary>SQL</summary><pre><code>(.*?)</code>',
        report.path.read_text(),
        re.S,
    )
    return {name: ppa.sql(html.unescape(sql), db=report.advice.run.db) for name, sql in found}


def move(page, control, label):
    labels = next(it for it in page.evaluate("winnerMap.controls") if it["name"] == control)[
        "labels"
    ]
    page.locator(f"#{control}").fill(str(labels.index(label)))
    assert page.inner_text(f"output[for={control}]") == label


def shown(page):
    return page.get_attribute("#answer", "data-strategy"), page.inner_text("#answer b")


def test_the_disk_control_gives_the_answer_of_recommend(planted, visit):
    page, picks = visit(planted.path), set()
    for label in ("50 MB/s", "200 MB/s", "2 GB/s", "hdd"):
        move(page, "disk", label)
        best = ppa.recommend(planted.advice.run, disk=label.replace(" ", "")).best.to_dict()
        strategy, headline = shown(page)
        assert strategy == best["strategy_id"]
        rate = float(re.search(r": ([\d,.]+) samples/s", headline)[1].replace(",", ""))
        assert rate == pytest.approx(best["samples_per_s"], rel=0.005)
        picks.add(best["split"])
    assert picks == {"none", "packed", "resize"}


@pytest.mark.slow
def test_every_control_moves_the_answer_and_the_command_shown_agrees(planted, visit):
    page = visit(planted.path)
    seen = [shown(page)]
    moves = {"disk": "200 MB/s", "cpus": "16 cores", "ram": "100 GB", "storage": "10 GB"}
    for control, label in moves.items():
        move(page, control, label)
        command = shlex.split(page.inner_text("#answer code"))[1:]
        best = json.loads(ok(*command, "--db", planted.advice.run.db, "--json"))["best"]
        assert shown(page)[0] == best["strategy_id"]
        assert shown(page) != seen[-1]
        seen.append(shown(page))


@pytest.mark.slow
def test_a_click_on_the_map_moves_the_controls(planted, visit):
    page = visit(planted.path)
    assert page.locator("#map .heatmap-label", has_text="★").count() == 1
    page.locator("#map .heatmap-label").first.click(force=True)
    page.locator("output[for=cpus]", has_text="1 core").wait_for()
    assert page.inner_text("output[for=disk]") == "20 MB/s"


@pytest.mark.slow
@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (360, "dark")])
def test_every_chart_is_drawn_within_the_window(profiled, visit, width, scheme):
    page = visit(profiled.path, width, scheme)
    for name in CHARTS:
        assert page.locator(f"#{name} .trace path").count() > 1
    assert page.evaluate("document.documentElement.scrollWidth") == width
    ink = page.evaluate("getComputedStyle(document.body).color")
    assert page.locator("#splits .annotation-text").first.evaluate("it => it.style.fill") == ink


def test_users_text_stays_text_in_the_page(profiled, visit):
    page = visit(profiled.path)
    assert page.title() == f"{HOSTILE}: ppa report"
    assert page.locator("#pipeline .stage > b").nth(2).inner_text() == HOSTILE
    assert HOSTILE in page.locator("#caches .annotation-text").all_text_contents()
    assert "<b>cat/<img src=x onerror=alert(1)>.jpg" in page.inner_text("#findings")
    assert (page.locator("script").count(), page.locator("img:not(.samples > *)").count()) == (3, 0)


def test_each_stage_shows_the_same_samples_as_they_leave_it(profiled, visit):
    page = visit(profiled.path)
    shape = "all => all.map(it => it.naturalWidth / it.naturalHeight)"
    cards = [it.locator("img") for it in page.locator("#pipeline .stage").all()]
    source, decoded, resized, _, cropped = (it.evaluate_all(shape) for it in cards[:5])
    assert (source, cropped) == ([], [1, 1, 1])
    assert decoded != cropped
    assert resized == pytest.approx(decoded, rel=0.04)
    assert len(page.locator("#remedies tr").all()) == 1 + len(profiled.advice.remedies)


@pytest.mark.slow
def test_pictures_stay_out_of_exports_imports_and_a_report_that_asks(profiled):
    run = profiled.advice.run
    ppa.export("exported", run)
    ppa.import_("exported", db="a.duckdb")
    ppa.import_(run.db, db="b.duckdb")
    shutil.copy(run.db, "copied.duckdb")
    assert not list(Path("exported").glob("pictures*"))
    reports = [ppa.report(db=f"{name}.duckdb", out=f"{name}.html") for name in ("a", "b", "copied")]
    reports.append(ppa.report(run, no_pictures=True))
    shown = ["data:image/jpeg;base64,/9j/" in it.path.read_text() for it in reports]
    assert shown == [False, False, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("width", [1200, 360])
def test_a_long_name_wraps_only_between_its_words(planted, visit, width):
    names = ["random_resized_crop_and_interpolation", "RandomResizedCropAndInterpolation"]
    names += ["contrastlimitedequalisation", *(f"stage_number_{n}" for n in range(6))]
    run = planted.advice.run
    stages = [replace(run.stages[2], ordinal=3 + n, stage=it) for n, it in enumerate(names)]
    advice = replace(planted.advice, run=replace(run, stages=[*run.stages, *stages]))
    page = visit(ppa.report(advice).path, width)
    lines_of_each_word = """names => names.flatMap(name => [...name.childNodes]
        .filter(it => it.data).map(word => { const range = new Range(); range.selectNode(word);
                       return range.getClientRects().length }))"""
    lines = page.locator("#pipeline .stage > b").evaluate_all(lines_of_each_word)
    assert len(lines) > 30
    assert set(lines) == {1}
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_the_map_shows_a_tie_as_one(planted, visit):
    page = visit(planted.path)
    move(page, "disk", "50 MB/s")
    assert "It ties with packed." in page.inner_text("#answer p")
    assert page.locator("#map .heatmap-label").first.text_content().startswith("A=B")
    move(page, "disk", "2 GB/s")
    assert "ties" not in page.inner_text("#answer p")


@pytest.mark.slow
def test_users_text_stays_text_in_the_terminal(profiled):
    for command in (["recommend"], ["runs"], ["report"]):
        assert HOSTILE in ok(*command, "--db", profiled.advice.run.db)


def test_the_page_opens_with_the_advice_and_marks_its_split(planted):
    text = planted.path.read_text()
    assert text.startswith("<!doctype html>")
    header = re.sub("<.*?>", "", re.search("<h1>.*?</header>", text, re.S)[0])
    said = [line.strip() for line in html.unescape(header).splitlines()]
    assert said[:3] == str(planted.advice).splitlines()[:3]
    assert said[1].startswith("Do: store the output of resize")
    items = re.findall(r'<li class="(stage|stage offline|split)"', text)
    assert items == ["stage offline", "stage offline", "stage offline", "split"]


def test_every_charts_sql_runs(profiled):
    results = queries(profiled)
    assert set(results) == {"pipeline", "winners", *CHARTS}
    assert [name for name, rows in results.items() if not len(rows)] == []


@pytest.mark.slow
@pytest.mark.parametrize("question", [{}, {"cpus": 8, "disk": "300MB/s", "dataset_size": 10**6}])
def test_the_sql_of_the_splits_gives_the_figures_drawn(planted, question):
    report = ppa.report(planted.advice.run, **question)
    rows = {row["split"]: row for row in queries(report)["splits"].to_pylist()}
    figure = embedded(report, "figures")["splits"]
    names = [note["text"].split()[0] for note in figure["layout"]["annotations"]]
    bars = [it for it in figure["data"] if it.get("type") == "bar"]
    for axis, column in (("x", "samples_per_s"), ("x2", "bytes_total")):
        drawn = [it["x"][0] for it in bars if it["xaxis"] == axis]
        assert drawn == pytest.approx([rows[name][column] for name in names], rel=1e-3)
    hatched = ["pattern" in it["marker"] for it in bars if it["xaxis"] == "x"]
    assert hatched == [rows[name]["basis"] == "predicted" for name in names] == [bool(question)] * 4


def test_a_mix_marks_the_share_that_is_stored(planted):
    report = ppa.report(planted.advice.run, disk="2Gbit/s", mix=True)
    assert 0 < (share := report.advice.best.shares["resize"]) < 1
    assert f'<li class="split">store {share:.0%}</li>' in report.path.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("kept", [0, 1, 4])
def test_an_interrupted_run_gives_a_report_of_what_it_has(tmp_path, visit, kept):
    plant(tmp_path / "ppa.duckdb", rounds=1)
    cut = f"DELETE FROM _trials WHERE trial >= {kept}; UPDATE _runs SET status = 'interrupted'"
    ppa.sql(cut, write=True)
    assert "interrupted" in ok("report")
    page = visit(tmp_path / "report.html", drawn="#map .heatmap-label" if kept else "#pipeline")
    assert "interrupted" in page.inner_text("header .warning")
    assert page.locator("#caches .bars .point").count() == min(kept, 3)
    assert page.locator("#pipeline .stage").count() == 3


def test_a_report_replaces_only_a_report(planted, tmp_path):
    shutil.copy(planted.path, "old.html")
    assert "1 core like" in ppa.report(planted.advice.run, "old.html", cpus=1).path.read_text()
    (tmp_path / "mine.html").write_text("<h1>Mine</h1>")
    with pytest.raises(ppa.InputError, match="not a ppa report"):
        ppa.report(planted.advice, "mine.html")
    assert (tmp_path / "mine.html").read_text() == "<h1>Mine</h1>"
    assert sorted(os.listdir()) == ["mine.html", "old.html"]


@pytest.mark.slow
@pytest.mark.parametrize("width", [1200, 375])
def test_a_watched_jobs_page_has_its_timeline_breakdown_and_findings(tmp_path, visit, width):
    plant(tmp_path / "ppa.duckdb", rounds=1)
    record(tmp_path / "ppa.duckdb", node=HOSTILE, name=HOSTILE, step=lambda *_: {"data_s": 0.1})
    ok("report")
    page = visit(tmp_path / "report.html", width, drawn="#slowest .bars")
    assert page.inner_text("h1").startswith("Training steps wait for data 50% of the time.")
    assert page.inner_text("#timeline0 h2") == f"Timeline of {HOSTILE}"
    assert "input_bound" in page.inner_text("#findings .warning")
    assert page.locator("#timeline0 .scatterlayer .trace").count() >= 6
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    figures = json.loads(page.text_content("#figures"))
    assert figures["timeline0"]["data"][0]["y"][5:-5] == pytest.approx([50] * 66, abs=2)
    assert all(len(ppa.sql(it)) for it in page.locator(".sql code").all_text_contents())
    assert ppa.report(cpus=4).advice.best.split == "resize"
