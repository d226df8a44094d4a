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
from klaam_pipeline.scoring.error_rates import Scores
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.utterances import Utterance
from klaam_pipeline.text import to_arabic
from tests.making import run_process, write, write_rows

SENTENCES = st.lists(st.sampled_from("abcd"), max_size=8).map(" ".join)
ANNOTATORS = ["Ali", "Omar", "Alaa", "Mohamed"]


@pytest.fixture
def score(cli):
    """Return a function that runs `score --json` and returns its metrics."""

    def run(hypothesis, *references_and_flags):
        code, printed, logged = cli(
            "score", "--json", "--hypothesis", hypothesis, "--reference", *references_and_flags
        )
        assert code == 0, logged
        return json.loads(printed)

    return run


def as_published(rate, counts, keys):
    return [f"{100 * rate:.2f}", *(str(counts[key]) for key in keys)]


@pytest.mark.parametrize("script", ["buckwalter", "arabic"])
def test_mgb3_protocol_gives_every_published_count(real_data, score, tmp_path, script):
    folder = real_data / "mgb3-dev"
    hypothesis = folder / "hyp_chainTDNN_MGB2.QCRI"
    if script == "arabic":
        lines = [line.partition(" ") for line in hypothesis.read_text().splitlines()]
        converted = [f"{utterance_id} {to_arabic(text)}\n" for utterance_id, _, text in lines]
        hypothesis = write(tmp_path / "hyp", "".join(converted))
    references = [folder / f"text_noverlap.{name}" for name in ANNOTATORS]
    metrics = score(hypothesis, *references, "--protocol=mgb3")

    published_lines = [line for line in (folder / "results.brief").read_text().splitlines() if "%" in line]
    *published_wers, published_mr_wer = [re.findall(r"[\d.]+", line) for line in published_lines]
    edit_kinds = ["insertions", "deletions", "substitutions"]
    for annotator, published in zip(metrics["by_reference"], published_wers, strict=True):
        keys = ["errors", "reference", *edit_kinds]
        assert as_published(annotator["wer"], annotator["words"], keys) == published
    assert as_published(metrics["mr_wer"], metrics["mr_words"], [*edit_kinds, "hits"]) == published_mr_wer
    assert metrics["normalization"] == "mgb3"
    assert metrics["utterances"] == 1927
    assert metrics["av_wer"] == pytest.approx(0.6212, abs=1e-4)
    assert len(metrics["not_in_every_reference"]) == 151


@given(SENTENCES, SENTENCES)
def test_alignments_keep_every_word_at_the_least_cost(reference, hypothesis):
    standard_pairs = edits.align_words(reference, hypothesis)
    mgb3_pairs = edits.align_words_mgb3(reference, hypothesis)
    for pairs in (standard_pairs, mgb3_pairs):
        assert [word for word, _ in pairs if word] == reference.split()
        assert [word for _, word in pairs if word] == hypothesis.split()

    standard_counts = edits.count_words(standard_pairs)
    jiwer_counts = jiwer.process_words(reference, hypothesis)
    for kind in ("hits", "substitutions", "deletions", "insertions"):
        assert getattr(standard_counts, kind) == getattr(jiwer_counts, kind)

    mgb3_counts = edits.count_words(mgb3_pairs)
    mgb3_cost = mgb3_counts.errors + mgb3_counts.substitutions
    assert mgb3_cost == Indel.distance(reference.split(), hypothesis.split())
    assert edits.count_multi_reference([mgb3_pairs, mgb3_pairs]) == mgb3_counts


@pytest.mark.parametrize(
    ("protocol", "text", "scored"),
    [
        ("mgb2", "سُؤَالٌ، إلى رئيسةِ الـ BBC مدر# ؟", "سءال الي رءيسه ال bbc مدر"),
        ("mgb3", "سؤال إلى رئيسة <UNK> @@LATBBC مدر# ... آن", "سؤال الي رئيسه <UNK> @@LATBBC مدر ان"),
    ],
)
def test_protocols_normalize_as_their_challenges_do(protocol, text, scored):
    assert ScoringRules(protocol)(text) == scored


def test_score_reports_missing_ids_and_each_groups_rate(tmp_path, score, cli):
    rows = [
        {"id": "a", "text": "حب شمس", "corpus": "x", "speaker": "s", "duration": 1},
        {"id": "b", "text": "الآن، هب!", "corpus": "y", "speaker": "s", "start": 3, "end": 9},
        {"id": 7, "text": "نعم", "corpus": "y", "speaker": "t", "seconds": 30},
    ]
    reference = write_rows(tmp_path / "r.jsonl", rows)
    hypothesis = write(tmp_path / "h", "a Hb $ms\nb Al|n Hb\nz lA")
    metrics = score(hypothesis, reference)
    assert metrics["wer"] == 2 / 5
    assert metrics["normalization"] == "default"
    assert metrics["missing_in_hypothesis"] == ["7"]
    assert metrics["missing_in_reference"] == ["z"]

    def wer_of(groups):
        return {name: group["wer"] for name, group in groups.items()}

    assert wer_of(metrics["by_corpus"]) == {"x": 0, "y": 2 / 3}
    assert wer_of(metrics["by_speaker"]) == {"x/s": 0, "y/s": 0.5, "y/t": 1}
    assert wer_of(metrics["by_length"]) == {"0 to 2 s": 0, "5 to 10 s": 0.5, "20 s and more": 1}

    _, printed, _ = cli("score", "--hypothesis", hypothesis, "--reference", reference)
    assert "40.00%" in printed
    assert "no hypothesis, taken as empty: 1 (7)" in printed
    assert "not scored: 1 (z)" in printed


def test_ctm_is_scored_by_the_times_of_an_stm(tmp_path, score):
    stm = ";; note\nep 0 amr 0.0 2.0 <o,f0,male> a b\nep 0 amr 2.0 4.0 ignore_time_segment_in_scoring\n"
    stm += "ep 0 mona 5.0 7.0 c d\nunheard 0 mona 0.0 1.0 e"
    words = [("ep", 5.1, "c"), ("ep", 0.1, "a"), ("ep", 1.7, "b"), ("ep", 3.0, "skipped"), ("ep", 7.1, "d")]
    ctm = "".join(f"{name} 1 {start} 0.4 {word} 0.9\n" for name, start, word in [*words, ("other", 0.5, "x")])
    metrics = score(write(tmp_path / "system", ctm), write(tmp_path / "truth", stm))
    assert metrics["words"]["hits"] == 4
    assert metrics["words"]["errors"] == 1
    assert metrics["words_outside_segments"] == 1
    assert metrics["missing_in_hypothesis"] == ["unheard_0.000_1.000"]
    assert metrics["missing_in_reference"] == ["other 1"]
    assert metrics["by_speaker"]["amr"]["wer"] == 0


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
def test_score_refuses_a_bad_file(tmp_path, cli, name, content, message):
    hypothesis = write(tmp_path / name, content)
    reference = write(tmp_path / "r", "a x\nb y")
    code, printed, logged = cli("score", "--hypothesis", hypothesis, "--reference", reference)
    assert code == 2
    assert printed == ""
    assert message in logged


def test_bootstrap_interval_has_the_width_that_theory_gives():
    rng = np.random.default_rng(0)
    utterances = []
    for number in range(400):
        words = np.where(rng.random(10) < 0.2, "x", "a")
        utterances.append(Utterance(id=str(number), text=" ".join(words), references=("a " * 10,)))
    metrics = Scores(utterances, ScoringRules()).metrics()
    low, high = metrics["wer_interval"]
    assert low < metrics["wer"] < high
    assert high - low == pytest.approx(2 * 1.96 * (0.2 * 0.8 / 4000) ** 0.5, rel=0.12)


def test_comparison_p_value_agrees_with_the_sign_test(tmp_path, score):
    def transcripts(name, wrong_rows):
        lines = [f"u{row} {'x' if row in wrong_rows else 'a'}\n" for row in range(40)]
        return write(tmp_path / name, "".join(lines))

    reference = transcripts("reference", wrong_rows=[])
    first = transcripts("first", wrong_rows=range(8))
    second = transcripts("second", wrong_rows=[9])
    comparison = score(first, reference, "--compare", second)["comparison"]["wer"]
    assert comparison["other"] == 1 / 40
    assert comparison["difference"] == pytest.approx(-7 / 40)
    assert comparison["p_value"] == pytest.approx(2 * (1 + 9) / 2**9, abs=0.006)  # 8 to 1
    low, high = comparison["interval"]
    assert low < -7 / 40 < high <= 0
    assert score(first, reference, "--compare", first)["comparison"]["wer"]["p_value"] == 1


def test_score_does_not_import_torch(tmp_path):
    file = write(tmp_path / "text", "a x y")
    command = ["-m", "klaam_pipeline", "score", "--hypothesis", file, "--reference", file]
    result = run_process(sys.executable, "-X", "importtime", *command)
    assert "0.00%" in result.stdout
    assert " torch\n" not in result.stderr
