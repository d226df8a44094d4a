import re
import shutil

import numpy as np
import pytest

from klaam_pipeline import InputError, score
from tests.making import run_process, write, write_rows

REFERENCES = ["صباح الخير يا جماعة", "نعم لا", "إلى اللقاء"]
HYPOTHESES = ["صباح الخير جماعة", "نعم بلى", "إلى اللقاء"]
LAYOUTS = {
    "text": ("", "{id} {text}"),
    "marked.txt": ("", "\u200f{id}\u200e {text}"),
    "rows.csv": ("id,text\n", "{id},{text}"),
    "bare.csv": ("", "{id},{text}"),
    "rows.tsv": ("utt_id\tsentence\n", "{id}\t{text}"),
    "rows.trn": ("", "{text} ({id})"),
    "trn.txt": ("", "{text} ({id})"),
    "sentences.txt": ("", "{text}"),
}


def saved(path, texts):
    header, line = LAYOUTS[path.name]
    return write(path, header + "".join(line.format(id=id, text=text) + "\n" for id, text in texts.items()))


def numbered(texts):
    return {f"u_{number}": text for number, text in enumerate(texts)}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_score(tmp_path, name):
    references = saved(tmp_path / "r" / name, numbered(REFERENCES))
    hypotheses = saved(tmp_path / "h" / name, numbered(HYPOTHESES))
    assert score(references=references, hypotheses=hypotheses)["wer"] == 2 / 8


def test_mgb3_scores_the_same_in_every_layout(real_data, tmp_path):
    def texts(name):
        lines = next((real_data / "mgb3-dev").glob(name)).read_text().splitlines()
        return {id: text for id, _, text in (line.partition(" ") for line in lines)}

    references = texts("*.Ali")
    hypotheses = {id: texts_of.get(id, "") for texts_of in [texts("*hyp*")] for id in references}
    rates = {
        score(
            references=saved(tmp_path / "r" / name, references),
            hypotheses=saved(tmp_path / "h" / name, hypotheses),
        )["wer"]
        for name in LAYOUTS
    }
    assert len(rates) == 1


def test_a_nemo_output_is_scored_by_its_predictions(tmp_path):
    rows = [
        {"audio_filepath": "a.wav", "offset": offset, "text": text, "pred_text": predicted}
        for offset, (text, predicted) in enumerate(zip(REFERENCES, HYPOTHESES, strict=True))
    ]
    file = write_rows(tmp_path / "out.json", rows)
    assert score(references=file, hypotheses=file)["wer"] == 2 / 8


@pytest.mark.parametrize(
    ("name", "texts", "message"),
    [
        ("text", {"u_0": "نعم", "x_1": "لا"}, "only 1 of 3 ids"),
        ("sentences.txt", numbered(HYPOTHESES), "has no ids"),
    ],
)
def test_files_that_cannot_be_paired_are_refused(tmp_path, name, texts, message):
    with pytest.raises(InputError, match=message):
        score(
            references=saved(tmp_path / "r/text", numbered(REFERENCES)),
            hypotheses=saved(tmp_path / name, texts),
        )


def test_speakers_of_two_corpora_stay_apart(tmp_path):
    rows = [
        {"id": 1, "corpus": name, "speaker": "1", "text": text, "references": ["نعم"]}
        for name, text in [("a", "نعم"), ("b", "لا")]
    ]
    file = write_rows(tmp_path / "hypotheses.jsonl", rows)
    assert sorted(
        speaker["wer"] for speaker in score(references=file, hypotheses=file)["by_speaker"].values()
    ) == [0, 1]


@pytest.mark.skipif(not shutil.which("sctk"), reason="needs sclite")
def test_alternatives_are_counted_as_sclite_counts_them(tmp_path):
    rng = np.random.default_rng(0)
    stm = []
    ctm = []
    for number in range(40):
        text = "one { two / too three / @ } four { five / six }"
        stm.append(f"talk 0 sara {10 * number} {10 * number + 9} {text}\n")
        words = [
            "one",
            *[["two"], ["too", "three"], []][rng.integers(3)],
            "four",
            rng.choice(["five", "six", "x"]),
        ]
        words = words[rng.integers(2) :]
        if words[-1] != "x" and rng.integers(2):  # after an error, the two may break a tie differently
            words.append("more")
        ctm += [f"talk 0 {10 * number + index}.1 0.5 {word}\n" for index, word in enumerate(words)]
    references = write(tmp_path / "a.stm", "".join(stm))
    hypotheses = write(tmp_path / "a.ctm", "".join(ctm))
    report = run_process(
        "sctk", "sclite", "-r", references, "stm", "-h", hypotheses, "ctm", "-o", "rsum", "stdout"
    )
    totals = re.findall(r"\d+", re.search(r"\|\s*Sum .*", report.stdout)[0])
    ours = score(references=references, hypotheses=hypotheses)["words"]
    assert [ours[key] for key in ("hits", "substitutions", "deletions", "insertions")] == list(
        map(int, totals[2:6])
    )
