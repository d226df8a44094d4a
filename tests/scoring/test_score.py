import json
import re
import sys

import jiwer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import Indel

from klaam_pipeline.scoring import edits
from klaam_pipeline.scoring.error_rates import Scores, Utterance
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.text import to_arabic
from tests.making import run_process, write, write_rows

SENTENCES = st.lists(st.sampled_from("abcd"), max_size=8).map(" ".join)
ANNOTATORS = ["Ali", "Omar", "Alaa", "Mohamed"]


@pytest.fixture
def score(cli):
    def run(hypothesis, *references_and_flags):
        code, out, err = cli(
            "score", "--json", "--hypothesis", hypothesis, "--reference", *references_and_flags
        )
        assert code == 0, err
        return json.loads(out)

    return run


@pytest.mark.parametrize("script", ["buckwalter", "arabic"])
def test_every_published_count_of_mgb3(real_data, score, tmp_path, script):
    folder = real_data / "mgb3-dev"
    hypothesis = folder / "hyp_chainTDNN_MGB2.QCRI"
    if script == "arabic":
        lines = (line.partition(" ") for line in hypothesis.read_text().splitlines())
        hypothesis = write(tmp_path / "hyp", "".join(f"{id} {to_arabic(text)}\n" for id, _, text in lines))
    results = score(hypothesis, *(folder / f"text_noverlap.{name}" for name in ANNOTATORS), "--protocol=mgb3")
    published = [
        re.findall(r"[\d.]+", line)
        for line in (folder / "results.brief").read_text().splitlines()
        if "%" in line
    ]

    def figures(rate, counts, *keys):
        return [f"{100 * rate:.2f}", *(str(counts[key]) for key in keys)]

    edit_kinds = ("insertions", "deletions", "substitutions")
    found = [
        figures(r["wer"], r["words"], "errors", "reference", *edit_kinds) for r in results["by_reference"]
    ]
    assert [*found, figures(results["mr_wer"], results["mr_words"], *edit_kinds, "hits")] == published
    assert (results["normalization"], results["utterances"]) == ("mgb3", 1927)
    assert results["av_wer"] == pytest.approx(0.6212, abs=1e-4)
    assert len(results["not_in_every_reference"]) == 151


@given(SENTENCES, SENTENCES)
def test_both_alignments_keep_every_word_at_the_least_cost(reference, hypothesis):
    plain, official = edits.align_words(reference, hypothesis), edits.align_officially(reference, hypothesis)
    for pairs in (plain, official):
        assert [said for said, _ in pairs if said] == reference.split()
        assert [heard for _, heard in pairs if heard] == hypothesis.split()
    counts, stock = edits.count_words(official), jiwer.process_words(reference, hypothesis)
    assert counts.errors + counts.substitutions == Indel.distance(reference.split(), hypothesis.split())
    assert edits.count_words(plain) == (stock.hits, stock.substitutions, stock.deletions, stock.insertions)
    assert edits.count_against_all([official, official]) == counts


@pytest.mark.parametrize(
    ("protocol", "text", "scored"),
    [
        ("mgb2", "سُؤَالٌ، إلى رئيسةِ الـ BBC مدر# ؟", "سءال الي رءيسه ال bbc مدر"),
        ("mgb3", "سؤال إلى رئيسة <UNK> @@LATBBC مدر# ... آن", "سؤال الي رئيسه <UNK> @@LATBBC مدر ان"),
    ],
)
def test_the_challenges_rules(protocol, text, scored):
    assert ScoringRules(protocol)(text) == scored


def test_missing_ids_are_reported_and_groups_add_up(tmp_path, score, cli):
    rows = [
        {"id": "a", "text": "حب شمس", "corpus": "x", "speaker": "s", "duration": 1},
        {"id": "b", "text": "الآن، هب!", "corpus": "y", "speaker": "s", "start": 3, "end": 9},
        {"id": 7, "text": "نعم", "corpus": "y", "speaker": "t", "seconds": 30},
    ]
    reference, hypothesis = (
        write_rows(tmp_path / "r.jsonl", rows),
        write(tmp_path / "h", "a Hb $ms\nb Al|n Hb\nz lA"),
    )
    results = score(hypothesis, reference)
    assert (results["wer"], results["normalization"]) == (2 / 5, "default")
    assert (results["missing_in_hypothesis"], results["missing_in_reference"]) == (["7"], ["z"])
    rates = {
        grouping: {k: own["wer"] for k, own in results[f"by_{grouping}"].items()}
        for grouping in ("corpus", "speaker", "length")
    }
    assert rates == {
        "corpus": {"x": 0, "y": 2 / 3},
        "speaker": {"x/s": 0, "y/s": 0.5, "y/t": 1},
        "length": {"0 to 2 s": 0, "5 to 10 s": 0.5, "20 s and more": 1},
    }
    out = cli("score", "--hypothesis", hypothesis, "--reference", reference)[1]
    assert all(
        text in out for text in ("40.00%", "no hypothesis, taken as empty: 1 (7)", "not scored: 1 (z)")
    )


def test_a_ctm_is_scored_by_the_times_of_an_stm(tmp_path, score):
    stm = ";; note\nep 0 amr 0.0 2.0 <o,f0,male> a b\nep 0 amr 2.0 4.0 ignore_time_segment_in_scoring\n"
    stm += "ep 0 mona 5.0 7.0 c d\nunheard 0 mona 0.0 1.0 e"
    words = [("ep", 5.1, "c"), ("ep", 0.1, "a"), ("ep", 1.7, "b"), ("ep", 3.0, "skipped"), ("ep", 7.1, "d")]
    ctm = "".join(f"{name} 1 {start} 0.4 {word} 0.9\n" for name, start, word in [*words, ("other", 0.5, "x")])
    results = score(write(tmp_path / "system", ctm), write(tmp_path / "truth", stm))
    assert (results["words"]["hits"], results["words"]["errors"], results["words_outside_segments"]) == (
        4,
        1,
        1,
    )
    assert results["missing_in_hypothesis"] == ["unheard_0.000_1.000"]
    assert results["missing_in_reference"] == ["other 1"]
    assert results["by_speaker"]["amr"]["wer"] == 0


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("h", "a x\na y", "h:2: a is also on line 1"),
        ("h", "q x", "shares no id"),
        ("h", "", "none at all"),
        ("h.jsonl", '{"id": "a", "text": "x"}\n{"id": "b"', "h.jsonl:2: is not valid JSON"),
        ("h.jsonl", '{"id": "a", "text": 5}', "not a string"),
        ("h.ctm", "ep 1 0.0 0.5 x", "has no times; give an STM"),
        ("h.ctm", "ep 1 soon 0.5 x", "h.ctm:1: 'soon' is not a time"),
    ],
)
def test_a_bad_file_stops_the_scoring(tmp_path, cli, name, content, message):
    files = write(tmp_path / name, content), write(tmp_path / "r", "a x\nb y")
    code, out, err = cli("score", "--hypothesis", files[0], "--reference", files[1])
    assert (code, out, message in err) == (2, "", True), err


def system(rng, error_rate, count=100):
    texts = (" ".join(np.where(rng.random(10) < error_rate, "x", "a")) for _ in range(count))
    return Scores([Utterance(str(n), text, ("a " * 10,)) for n, text in enumerate(texts)], ScoringRules())


def test_the_interval_has_the_width_that_theory_gives():
    results = system(np.random.default_rng(0), 0.2, count=400).results()
    low, high = results["wer_interval"]
    assert low < results["wer"] < high
    assert high - low == pytest.approx(2 * 1.96 * (0.2 * 0.8 / 4000) ** 0.5, rel=0.12)


def test_the_paired_test_agrees_with_the_sign_test(tmp_path, score):
    def lines(name, wrong):
        return write(tmp_path / name, "".join(f"u{n} {'x' if n in wrong else 'a'}\n" for n in range(40)))

    first, reference = lines("first", range(8)), lines("reference", [])
    better = score(first, reference, "--compare", lines("second", [9]))["comparison"]["wer"]
    assert (better["other"], better["difference"]) == (1 / 40, pytest.approx(-7 / 40))
    assert better["p_value"] == pytest.approx(2 * (1 + 9) / 2**9, abs=0.006)  # 8 to 1
    assert better["interval"][0] < -7 / 40 < better["interval"][1] <= 0
    assert score(first, reference, "--compare", first)["comparison"]["wer"]["p_value"] == 1


def test_score_does_not_load_torch(tmp_path):
    file = write(tmp_path / "text", "a x y")
    words = ["-m", "klaam_pipeline", "score", "--hypothesis", file, "--reference", file]
    result = run_process(sys.executable, "-X", "importtime", *words)
    assert ("0.00%" in result.stdout, " torch\n" in result.stderr) == (True, False)
