import json
import os
import shutil

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from klaam_pipeline.report import charts
from klaam_pipeline.scoring.metrics_schema import FORMAT_VERSION
from tests.making import recording, spoken, write, write_rows

HOSTILE = '"><script>document.title="run"</script><img src=x onerror=alert(1)>{{7*7}}'


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    driver = shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = ["headless", "disable-gpu", "no-first-run", "window-size=1200,900"]
    flags += ["disable-quic", "disable-background-networking", "disable-sync", "disable-component-update"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")
    for flag in flags:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


@pytest.fixture
def show(browser, tmp_path):
    """Open a copy of a report away from its folder, and return a function that finds its elements."""

    def open_copy(folder):
        browser.get(shutil.copy(folder / "report.html", tmp_path / "alone.html").as_uri())
        ready = "return [...document.querySelectorAll('audio')].every(audio => audio.readyState > 0)"
        WebDriverWait(browser, 30).until(lambda _: browser.execute_script(ready))
        assert browser.get_log("browser") == []
        assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
        assert not browser.find_elements("css selector", "script, img")
        return lambda selector: browser.find_elements("css selector", selector)

    return open_copy


@pytest.fixture
def corpus(tmp_path):
    samples = spoken("سلم باب لم", np.random.default_rng(0))
    recording(tmp_path / "c/a.wav", samples)
    rows = [
        {"id": HOSTILE, "audio": "a.wav", "start": 0, "end": 0.5, "text": HOSTILE, "speaker": HOSTILE},
        {"id": "whole", "audio": "a.wav", "start": 0, "end": len(samples) / 16_000, "text": "BBC سلم بال لم"},
        {"id": "lost", "audio": f"{HOSTILE}.wav", "start": 0, "end": 1, "text": "لم"},
    ]
    return write_rows(tmp_path / "c/dev.jsonl", rows)


def test_dataset_report_plays_its_clips_and_shows_text_as_text(corpus, tmp_path, cli, show):
    for max_seconds in (9, 10):  # the report does not stand in the way of preparing again
        assert (
            cli("prepare", corpus, "--output_dir", tmp_path / "out", f"--max_seconds={max_seconds}")[0] == 0
        )
    find = show(tmp_path / "out")
    assert [element.text for element in find(".speech")] == [HOSTILE, "BBC سلم بال لم"]
    assert [element.value_of_css_property("direction") for element in find(".speech")] == ["ltr", "rtl"]
    assert find("audio")[0].get_property("duration") == pytest.approx(0.5)
    assert "missing_audio 1" in find("#rejections")[0].text
    assert "U+0028 left parenthesis 1 removed" in find("#characters")[0].text
    assert sum(bar.rect["height"] > 1 for bar in find("rect")) == 2


def test_evaluation_report_shows_the_reference_above_the_hypothesis_from_right_to_left(
    corpus, speller, tmp_path, cli, show
):
    cli("evaluate", corpus, "--model", speller, "--output_dir", tmp_path / "out", "--cache_dir", tmp_path)
    shutil.rmtree(corpus.parent)
    (tmp_path / "out/report.html").unlink()
    assert cli("report", tmp_path / "out")[0] == 0
    find = show(tmp_path / "out")
    reference, hypothesis = (
        line.find_elements("css selector", "*") for line in find("#worst [dir=rtl]")[-2:]
    )
    assert [word.text for word in reference] == ["bbc", "سلم", "بال", "لم"]
    assert [word.tag_name for word in reference] == ["mark", "span", "mark", "span"]
    assert [(word.tag_name, word.text) for word in hypothesis] == [
        ("span", "سلم"),
        ("mark", "باب"),
        ("span", "لم"),
    ]
    assert reference[0].rect["y"] < hypothesis[0].rect["y"]
    assert [word.rect["x"] for word in reference] == sorted(
        (word.rect["x"] for word in reference), reverse=True
    )
    assert len({word.value_of_css_property("color") for word in reference}) == 2
    assert reference[0].value_of_css_property("text-decoration-line") == "none"
    assert HOSTILE in find("#by-speaker")[0].text
    assert "ل ب 1" in find("#confusions")[0].text


def test_run_report_has_its_curves_its_mix_and_its_results(finished, tmp_path, cli, show, browser):
    find = show(finished)
    results = json.loads((finished / "all_results.json").read_text())
    assert f"{results['eval_cer']:.2%}" in find(".tiles")[0].text
    curve_counts = [len(figure.find_elements("css selector", "polyline")) for figure in find("figure")]
    assert curve_counts == [4, 5, 1, 1]
    assert f"30.00% {results['train_share_small']:.2%}" in find("#mix")[0].text
    assert f"small 5 {results['eval_small_wer']:.2%}" in find("#by-corpus")[0].text
    browser.set_window_size(500, 800)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    browser.set_window_size(1200, 900)

    unfinished = shutil.copytree(finished, tmp_path / "run")
    for name in ("metrics.json", "trainer_state.json", "report.html"):
        (unfinished / name).unlink()
    assert cli("report", unfinished)[0] == 0
    assert len(show(unfinished)("figure")) == 4
    (unfinished / "plan.json").write_text("{")
    assert "plan.json: is damaged" in cli("report", unfinished)[2]


def test_report_refuses_metrics_of_a_newer_format_version(tmp_path, cli):
    write(tmp_path / "metrics.json", json.dumps({"format_version": FORMAT_VERSION + 1}))
    code, _, logged = cli("report", tmp_path)
    assert code == 2
    assert f"metrics.json: has format version {FORMAT_VERSION + 1}; upgrade" in logged


def test_line_chart_stays_inside_its_frame_and_skips_nan():
    sawtooth = [(step, step % 7 / 3) for step in range(5000)]
    chart = charts.line_chart("", {"a": sawtooth, "b": [(1, float("nan"))]})
    (points,) = chart.lines.values()
    assert len(points) == 400
    assert all(charts.LEFT <= x <= charts.RIGHT for x, _ in points)
    assert all(charts.TOP <= y <= charts.BOTTOM for _, y in points)


def test_a_runs_report_names_its_base_model_and_leads_with_the_results(finished, tiny_model):
    page = (finished / "report.html").read_text()
    assert f"Fine-tuned from <bdi>{tiny_model}</bdi>" in page
    assert page.index("<h2>Results") < page.index("<h2>Training") < page.index("Padding")
