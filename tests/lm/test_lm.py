import gzip
from collections import Counter
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from klaam_pipeline import InputError, build_dataset
from klaam_pipeline.lm import arpa, kneser_ney
from klaam_pipeline.lm.kneser_ney import estimate
from tests.making import spelling_corpus, write


def read_arpa(file):
    """Return each n-gram's log probability and log back-off weight."""
    model = {}
    for line in file.read_text("utf-8").splitlines():
        if "\t" in line:
            log_probability, ngram, *log_backoff = line.split("\t")
            model[tuple(ngram.split())] = float(log_probability), float(log_backoff[0]) if log_backoff else 0
    return model


def probability(model, context, word):
    if (*context, word) in model:
        log_probability, _ = model[*context, word]
        return 10**log_probability
    _, log_backoff = model.get(context, (0, 0))
    return 10**log_backoff * probability(model, context[1:], word)


def kneser_ney_formula(word, counts_in_context, all_counts, lower_probability):
    """Return a word's probability in one context, as Chen and Goodman write it."""
    counts_of_counts = Counter(all_counts.values())
    ratio = counts_of_counts[1] / (counts_of_counts[1] + 2 * counts_of_counts[2])
    discounts = [0]
    for count in (1, 2, 3):
        discounts.append(count - (count + 1) * ratio * counts_of_counts[count + 1] / counts_of_counts[count])
    total_discount = sum(discounts[min(count, 3)] for count in counts_in_context.values())
    discounted = counts_in_context[word] - discounts[min(counts_in_context[word], 3)]
    return (discounted + total_discount * lower_probability) / counts_in_context.total()


@settings(max_examples=60)
@given(
    sentences=st.lists(st.lists(st.sampled_from("abcde"), min_size=1, max_size=7), min_size=1, max_size=30),
    order=st.integers(2, 6),
    spared=st.sampled_from([0, 7, 1000]),
)
def test_kneser_ney_probabilities_add_up_to_one_in_any_context(tmp_path_factory, sentences, order, spared):
    file = tmp_path_factory.getbasetemp() / "lm.arpa"
    with patch.object(kneser_ney, "UNPRUNED_WORDS", spared):
        arpa.write(estimate(map(" ".join, sentences), order), file)
    model = read_arpa(file)
    for ngram in model:  # as KenLM requires
        assert len(ngram) == 1 or {ngram[1:], ngram[:-1]} <= model.keys()
    words = [ngram[0] for ngram in model if len(ngram) == 1 and ngram != ("<s>",)]
    contexts = [ngram for ngram in model if len(ngram) < order]
    for context in [(), ("<unk>",), *contexts]:
        assert sum(probability(model, context, word) for word in words) == pytest.approx(1, abs=1e-4)


def test_kneser_ney_bigrams_follow_the_published_formula(tmp_path):
    rng = np.random.default_rng(0)
    sentences = []
    bigrams = Counter()
    for _ in range(300):
        words = [f"w{rank}" for rank in rng.zipf(1.3, 6) % 500]
        sentences.append(" ".join(words))
        bigrams.update(pairwise(["<s>", *words, "</s>"]))
    arpa.write(estimate(sentences, 2), tmp_path / "lm.arpa")
    model = read_arpa(tmp_path / "lm.arpa")

    continuation_counts = Counter(word for _, word in bigrams)
    counts_after_w1 = Counter({word: count for (first, word), count in bigrams.items() if first == "w1"})
    uniform = 1 / (len(continuation_counts) + 1)
    for word in ("w1", "w7", "w499", "</s>"):
        unigram = kneser_ney_formula(word, continuation_counts, continuation_counts, uniform)
        bigram = kneser_ney_formula(word, counts_after_w1, bigrams, unigram)
        token = word if word in continuation_counts else "<unk>"
        assert probability(model, ("w1",), token) == pytest.approx(bigram, rel=1e-4)


def test_pruning_drops_only_long_ngrams_that_occur_once_in_a_large_text(tmp_path):
    rng = np.random.default_rng(0)
    large = [" ".join(f"w{rank}" for rank in ranks) for ranks in rng.zipf(1.3, (7000, 10)) % 50]
    sentences = ["a b c d", *large, "e f g h", "i j k l", "i j k l"]
    arpa.write(estimate(sentences, 4), tmp_path / "pruned.arpa")
    arpa.write(estimate(sentences, 4, prune=False), tmp_path / "whole.arpa")
    pruned = read_arpa(tmp_path / "pruned.arpa")
    whole = read_arpa(tmp_path / "whole.arpa")

    assert {len(ngram) for ngram in whole.keys() - pruned.keys()} == {3, 4}
    assert ("a", "b", "c", "d") in pruned
    assert ("i", "j", "k", "l") in pruned
    assert ("e", "f", "g") not in pruned
    assert probability(pruned, ("e", "f"), "g") > 10 * probability(pruned, (), "g")


def test_pruning_leaves_a_small_text_whole(tmp_path):
    rng = np.random.default_rng(0)
    sentences = [" ".join(f"w{rank}" for rank in ranks) for ranks in rng.integers(500, size=(500, 8))]
    arpa.write(estimate(sentences, 4), tmp_path / "pruned.arpa")
    arpa.write(estimate(sentences, 4, prune=False), tmp_path / "whole.arpa")
    assert (tmp_path / "pruned.arpa").read_bytes() == (tmp_path / "whole.arpa").read_bytes()


@settings(max_examples=60)
@given(data=st.data(), block_bytes=st.sampled_from([1, 50, 10_000]), is_gzipped=st.booleans())
def test_kenlm_gets_a_tidy_copy_wherever_a_file_is_untidy(tmp_path_factory, data, block_bytes, is_gzipped):
    file = tmp_path_factory.getbasetemp() / "untidy.arpa"
    arpa.write(estimate(["نعم لا", "لا لا نعم"], 3), file)
    tidy = file.read_bytes()
    with arpa.readable_by_kenlm(file, arpa.read_unigrams(file)) as readable:
        assert readable == file

    separators = [position for position, byte in enumerate(tidy) if byte in b" \t\n"]
    position = data.draw(st.sampled_from(separators))
    untidy = tidy[:position] + data.draw(st.sampled_from([b" ", b"\t", b"\r"])) + tidy[position:]
    untidy = data.draw(st.sampled_from([untidy, untidy, tidy + b"\nA remark\n"]))
    file.write_bytes(gzip.compress(untidy) if is_gzipped else untidy)
    with (
        patch.object(arpa, "_BLOCK_BYTES", block_bytes),
        arpa.readable_by_kenlm(file, arpa.read_unigrams(file)) as readable,
    ):
        assert readable.read_bytes() == tidy


def test_a_score_above_zero_is_given_to_kenlm_as_zero(tmp_path):
    content = "\\data\\\nngram 1=2\n\n\\1-grams:\n-1\t<unk>\n0.00001\ta\n\n\\end\\\n"
    file = write(tmp_path / "rounded.arpa", content)
    with arpa.readable_by_kenlm(file, arpa.read_unigrams(file)) as readable:
        assert read_arpa(readable)["a",] == (0, 0)


def test_lm_reads_only_the_training_text_of_every_kind_of_source(tmp_path, cli):
    spelling_corpus(tmp_path / "corpus", {"train": 3, "dev": 30}, seed=0)
    prepared = build_dataset(tmp_path / "corpus", tmp_path / "prepared")
    files = {
        "plain.txt": "كَتَبَ، الولد!\n\n<UNK>\n",
        "text.bw": "ep1_0 Hb $ms\nep1_1 Al|n",
        "a.srt": "1\n00:00:01,000 --> 00:00:02,000\n<i>نعم</i>\n",
        "a.stm": "ep 1 amr 0.0 1.0 لا",
    }
    sources = [tmp_path / "corpus", tmp_path / "prepared"]
    sources += [write(tmp_path / name, text) for name, text in files.items()]
    code, printed, _ = cli("lm", *sources, "--output", tmp_path / "new/lm.arpa.gz", "--order", 3)
    expected = {
        *" ".join(prepared["train"]["text"][:]).split(),
        *["كتب", "الولد", "حب", "شمس", "الآن", "نعم", "لا"],
    }
    assert code == 0
    assert set(arpa.read_words(tmp_path / "new/lm.arpa.gz")) == expected
    assert "in 11 sentences" in printed
    assert gzip.decompress((tmp_path / "new/lm.arpa.gz").read_bytes()).count(b"-grams:") == 3


def test_lm_refuses_mistakes_and_overwrites_nothing(tmp_path, cli):
    text = write(tmp_path / "text.txt", "نعم لا")
    assert "did not write" in cli("lm", text, "--output", text)[2]
    assert text.read_text("utf-8") == "نعم لا"
    assert "give 2 to 6" in cli("lm", text, "--output", tmp_path / "a", "--order", 1)[2]
    assert "no words" in cli("lm", write(tmp_path / "signs.txt", "?!"), "--output", tmp_path / "a")[2]


def test_arpa_file_that_is_truncated_is_refused(tmp_path):
    with pytest.raises(InputError, match="ends inside"):
        arpa.read_words(write(tmp_path / "cut.arpa", "\\data\\\n\\1-grams:\n-1\ta"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", "audio,text,split\na.wav,نعم لا,train\nb.wav,سري,test\n"),
        (
            "rows.jsonl",
            '{"audio": "a.wav", "text": "نعم لا"}\n{"audio": "b.wav", "text": "سري", "split": "dev"}\n',
        ),
        ("cues.txt", "1\n00:00:01,000 --> 00:00:02,000\nنعم لا\n"),
        ("labels.txt", "1.5\t2.5\tنعم لا\n"),
    ],
)
def test_lm_learns_neither_held_out_rows_nor_times_and_needs_no_audio(cli, tmp_path, name, content):
    code, _, logged = cli("lm", write(tmp_path / name, content), "--output", tmp_path / "lm.arpa")
    assert code == 0, logged
    assert set(arpa.read_words(tmp_path / "lm.arpa")) == {"نعم", "لا"}
