import gzip
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from klaam_pipeline import InputError, build_dataset
from klaam_pipeline.lm import arpa
from klaam_pipeline.lm.kneser_ney import estimate
from tests.making import spelling_corpus, write


def entries(file):
    rows = [line.split("\t") for line in file.read_text("utf-8").splitlines() if "\t" in line]
    return {tuple(row[1].split()): (float(row[0]), float(row[2]) if row[2:] else 0.0) for row in rows}


def probability(model, context, word):
    if (*context, word) in model:
        return 10 ** model[*context, word][0]
    return 10 ** model.get(context, (0, 0))[1] * probability(model, context[1:], word)


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.sampled_from("abcde"), min_size=1, max_size=7), min_size=1, max_size=30),
    st.integers(2, 6),
)
def test_the_words_after_any_context_add_up_to_one(tmp_path_factory, sentences, order):
    file = tmp_path_factory.getbasetemp() / "lm.arpa"
    arpa.write(estimate(map(" ".join, sentences), order), file)
    model = entries(file)
    words = [gram[0] for gram in model if len(gram) == 1 and gram != ("<s>",)]
    for context in [(), ("<unk>",), *(gram for gram in model if len(gram) < order)]:
        assert sum(probability(model, context, word) for word in words) == pytest.approx(1, abs=1e-4)


def test_a_bigram_has_the_probability_of_the_published_formula(tmp_path):
    rng = np.random.default_rng(0)
    sentences = [[f"w{n}" for n in rng.zipf(1.3, 6) % 500] for _ in range(300)]
    arpa.write(estimate(map(" ".join, sentences), 2), tmp_path / "lm.arpa")
    bigrams = Counter(pair for own in sentences for pair in zip(["<s>", *own], [*own, "</s>"], strict=True))
    preceded_by = Counter(word for _, word in bigrams)

    def smoothed(own, all_counts, word, lower):
        seen = Counter(all_counts.values())
        y = seen[1] / (seen[1] + 2 * seen[2])
        discounts = [0, *(k - (k + 1) * y * seen[k + 1] / seen[k] for k in (1, 2, 3))]
        freed = sum(discounts[min(count, 3)] for count in own.values())
        return (own[word] - discounts[min(own[word], 3)] + freed * lower) / own.total()

    after = Counter({word: count for (first, word), count in bigrams.items() if first == "w1"})
    for word in ("w1", "w7", "w499", "</s>"):
        unigram = smoothed(preceded_by, preceded_by, word, 1 / (len(preceded_by) + 1))
        found = probability(entries(tmp_path / "lm.arpa"), ("w1",), word if word in preceded_by else "<unk>")
        assert found == pytest.approx(smoothed(after, bigrams, word, unigram), rel=1e-4)


def test_sources_of_every_kind_give_their_training_text_only(tmp_path, cli):
    spelling_corpus(tmp_path / "corpus", {"train": 3, "dev": 30}, seed=0)
    prepared = build_dataset(tmp_path / "corpus", tmp_path / "prepared")
    files = {
        "plain.txt": "كَتَبَ، الولد!\n\n<UNK>\n",
        "text.bw": "ep1_0 Hb $ms\nep1_1 Al|n",
        "a.srt": "1\n00:00:01,000 --> 00:00:02,000\n<i>نعم</i>\n",
        "a.stm": "ep 1 amr 0.0 1.0 لا",
    }
    sources = [
        tmp_path / "corpus",
        tmp_path / "prepared",
        *(write(tmp_path / n, text) for n, text in files.items()),
    ]
    code, out, _ = cli("lm", *sources, "--output", tmp_path / "new/lm.arpa.gz", "--order", 3)
    expected = {
        *" ".join(prepared["train"]["text"][:]).split(),
        *["كتب", "الولد", "حب", "شمس", "الآن", "نعم", "لا"],
    }
    assert (code, set(arpa.read_words(tmp_path / "new/lm.arpa.gz"))) == (0, expected)
    assert "in 11 sentences" in out
    assert gzip.decompress((tmp_path / "new/lm.arpa.gz").read_bytes()).count(b"-grams:") == 3


def test_mistakes_are_refused_and_lose_nothing(tmp_path, cli):
    text = write(tmp_path / "text.txt", "نعم لا")
    assert "is no ARPA file" in cli("lm", text, "--output", text)[2]
    assert text.read_text("utf-8") == "نعم لا"
    assert "give 2 to 6" in cli("lm", text, "--output", tmp_path / "a", "--order", 1)[2]
    assert "no words" in cli("lm", write(tmp_path / "signs.txt", "?!"), "--output", tmp_path / "a")[2]
    with pytest.raises(InputError, match="ends inside"):
        arpa.read_words(write(tmp_path / "cut.arpa", "\\data\\\n\\1-grams:\n-1\ta"))
