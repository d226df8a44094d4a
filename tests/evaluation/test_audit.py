import base64
import csv
import io
import re

import numpy as np
import pytest
import soundfile
import soxr

import klaam_pipeline as kp
from klaam_pipeline import InputError, audio
from klaam_pipeline.evaluation.audit.fit import misfit
from tests import making
from tests.hub.test_published_datasets import card, foreign, plain, put
from tests.making import demo_speech, recording, sentence, spoken, write_rows

TEXT = "هذا نص طوله يناسب ثلاث ثوان"


def read_table(folder):
    with (folder / "audit.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def reencoded(samples):
    file = io.BytesIO()
    soundfile.write(file, 0.7 * samples, 16_000, format="MP3")
    return np.concatenate(list(audio.stream(file)))


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """A corpus of speech with one clip of each fault, which is the clip's id."""
    folder = tmp_path_factory.mktemp("audit") / "talks"
    speech = (demo_speech(4 * number, 3) for number in range(100))
    first, second, third = (next(speech) for _ in range(3))
    narrow = soxr.resample(next(speech), 16_000, 8_000)
    loud = next(speech)
    train = {
        "first": (first, TEXT),
        "second": (second, f"{TEXT} هنا"),
        "third": (third, f"{TEXT} هناك"),
        **{f"clean{number}": (next(speech), TEXT) for number in range(5)},
        "duplicate": (first, "نص آخر لهذا الصوت نفسه هنا"),
        "duplicate-reencoded": (reencoded(second), f"{TEXT} هنا"),
        "text_too_long": (next(speech), " ".join([TEXT] * 5)),
        "text_too_short": (demo_speech(70, 9), "لا"),
        "clipped": (np.clip(6 * loud / np.abs(loud).max(), -1, 1), TEXT),
        "narrowband": (soxr.resample(narrow, 8_000, 16_000), TEXT),
        "lost_letters": (next(speech), "???? ?? ????"),
        "mojibake": (next(speech), TEXT.encode().decode("cp1256")),
        "mojibake-latin": (next(speech), TEXT.encode("cp1256").decode("latin-1")),
    }
    dev = {"in_train": (reencoded(third), f"{TEXT} هناك"), "speaker_in_train": (next(speech), TEXT)}
    for split, clips in {"train": train, "dev": dev}.items():
        rows = [
            {"id": id, "audio": f"{id}.wav", "text": text, "speaker": id} for id, (_, text) in clips.items()
        ]
        rows[-1]["speaker"] = "both"
        for id, (samples, _) in clips.items():
            recording(folder / f"{id}.wav", samples)
        if split == "train":
            recording(folder / "phone.wav", soxr.resample(next(speech), 16_000, 8_000), 8_000)
            rows.append({"id": "clean-phone", "audio": "phone.wav", "text": TEXT})
        write_rows(folder / f"{split}.jsonl", rows)
    return folder


@pytest.mark.parametrize("is_prepared", [False, True])
def test_each_fault_is_found_without_a_model_and_nothing_else(faulty, is_prepared, tmp_path):
    source = faulty
    if is_prepared:
        kp.build_dataset(faulty, source := tmp_path / "prepared", num_workers=1)
    result = kp.audit(source, tmp_path / "audit", cache_dir=faulty.parent / "cache")
    rows = read_table(tmp_path / "audit")
    assert {row["id"]: row["problem"] for row in rows} == {
        id: id.partition("-")[0] for id in [*result.problems, "duplicate-reencoded", "mojibake-latin"]
    }
    assert len(result.problems) == 9
    assert [row["id"] for row in (rows[0], rows[-1])] == ["lost_letters", "speaker_in_train"]
    assert (rows[0]["file"], rows[0]["line"]) == ("train.jsonl", "15")
    assert (rows[-1]["file"], rows[-1]["line"], rows[-1]["correction"]) == ("dev.jsonl", "2", "")
    page = (tmp_path / "audit/report.html").read_text()
    played = [audio.from_flac(base64.b64decode(data)) for data in re.findall('flac;base64,([^"]+)', page)]
    assert len(played) == len(rows) + 3 - is_prepared  # with three twins; lost letters were not prepared


def test_real_speech_has_few_false_alarms(real_data, tmp_path):
    result = kp.audit(real_data / "commonvoice-ar", tmp_path / "audit", cache_dir=tmp_path)
    assert result.clips == 100
    assert result.doubtful_clips <= 10


def test_text_stays_text_in_the_table_and_the_page(tmp_path):
    texts = {"007": "=1+1", "-2": "@SUM(A1) <script>", "3-1": "\t+cmd"}
    for id in texts:
        recording(tmp_path / f"talks/{id}.wav", demo_speech(0, 19))
    write_rows(
        tmp_path / "talks/a.jsonl",
        [{"id": id, "audio": f"{id}.wav", "text": text} for id, text in texts.items()],
    )
    kp.audit(tmp_path / "talks", tmp_path / "talks/audit", cache_dir=tmp_path)
    assert (tmp_path / "talks/audit/audit.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    rows = read_table(tmp_path / "talks/audit")
    assert {row["id"]: row["text"] for row in rows} == {
        f"'{id}": f"'{text.strip()}" for id, text in texts.items()
    }
    assert "<script>" not in (tmp_path / "talks/audit/report.html").read_text()
    assert kp.audit(tmp_path / "talks", tmp_path / "talks/audit", cache_dir=tmp_path).clips == 3


def programme(folder, name, seed, shift=0.0, linger=0.0):
    """Write a recording of tones with pauses, and return its rows."""
    rng = np.random.default_rng(seed)
    pieces = [making.noise(3, seed) / 1000]
    rows = []
    for number in range(12):
        text = sentence(rng, 6)
        start = sum(map(len, pieces)) / 16_000
        pieces += [spoken(text, rng), making.noise(3 * linger + 0.3, seed) / 1000]
        end = start + len(pieces[-2]) / 16_000 + linger
        rows.append(
            {
                "id": f"{name}{number}",
                "audio": f"{name}.wav",
                "start": start + shift,
                "end": end + shift,
                "text": text,
            }
        )
    recording(folder / f"{name}.wav", np.concatenate([*pieces, pieces[0]]))
    return rows


def test_a_model_ranks_the_wrong_texts_first_and_names_shifted_recordings(speller, tmp_path):
    folder = tmp_path / "talks"
    rows = [row for seed in range(4) for row in programme(folder, f"good{seed}-", seed)]
    true_texts = {row["id"]: row["text"] for row in rows[:4]}
    rows[0]["text"], rows[1]["text"] = rows[1]["text"], rows[0]["text"]
    rows[2]["text"] = " ".join(rows[2]["text"].split()[3:])
    rows[3]["text"] += " باب سلم مال"
    write_rows(folder / "train.jsonl", rows + programme(folder, "lingering", 7, linger=1.5))
    result = kp.audit(folder, tmp_path / "audit", model=speller, cache_dir=tmp_path)
    assert {row["id"]: row["heard"] for row in read_table(tmp_path / "audit")} == true_texts
    assert not result.shifted_recordings

    write_rows(
        folder / "train.jsonl", rows + programme(folder, "late", 8, 2.5) + programme(folder, "early", 9, -1)
    )
    result = kp.audit(folder, tmp_path / "audit", model=speller, cache_dir=tmp_path)
    assert result.shifted_recordings == pytest.approx({"late": -2.5, "early": 1}, abs=0.3)
    assert "late: the text comes about 2." in str(result)


def test_whisper_audits_too(tmp_path, cli):
    corpus = making.small_corpus(tmp_path / "talks", train=["باب سلم", "مال سال"])
    flags = ["--model", making.tiny_whisper(tmp_path / "whisper"), "--output_dir", tmp_path / "audit"]
    code, printed, _ = cli("audit", corpus, *flags, "--cache_dir", tmp_path)
    assert code == 0
    assert "poor_fit: 2" in printed


def test_missing_words_fit_worse_than_scattered_errors():
    text = "تعتبر المدينة رابع أكبر مدينة في محافظة ديالى والأكبر كثافة"
    scattered = "تعتبل المديلة رابغ اكبر مدينه في محافضة ديالا والأكبل كسافة"
    assert misfit(text, text.replace("أ", "ا")) == 0
    assert 2 * misfit(text, scattered) < misfit(text, text.replace("مدينة في محافظة", ""))
    assert misfit(text, text.replace("كثافة", "")) > misfit(text, text.replace("ديالى", "")) == 5


def test_an_edited_table_is_not_replaced_and_a_second_audit_keeps_its_corrections(faulty, tmp_path):
    options = {"cache_dir": faulty.parent / "cache"}
    table = kp.audit(faulty, tmp_path, **options).file
    edited = table.read_text().replace("???? ?? ????,,", f"???? ?? ????,,{TEXT}").replace("لا,,", "لا,,DROP")
    table.write_text(f"{edited}gone,,نعم,,DROP\n")
    with pytest.raises(InputError, match="has been edited"):
        kp.audit(faulty, tmp_path, **options)
    result = kp.audit(faulty, tmp_path, corrections=table, overwrite=True, **options)
    assert not {"lost_letters", "text_too_short"} & result.problems.keys()
    kept = {row["id"]: (row["text"], row["correction"]) for row in read_table(tmp_path) if row["correction"]}
    assert kept == {
        "lost_letters": ("???? ?? ????", TEXT),
        "text_too_short": ("لا", "DROP"),
        "gone": ("نعم", "DROP"),
    }


def test_a_split_that_is_all_question_marks_is_listed(tmp_path):
    corpus = making.small_corpus(tmp_path / "talks", train=["باب سلم"], dev=["??? ??"], test=["باب سلم"])
    assert kp.audit(corpus, tmp_path / "audit", cache_dir=tmp_path).problems == {"lost_letters": 1}


def test_two_training_splits_of_a_hub_dataset_are_read_once(loopback_hub, tmp_path):
    put(
        loopback_hub,
        card(default={"clean_train": "a.parquet", "noisy_train": "b.parquet"})
        | {"a.parquet": plain(), "b.parquet": foreign()},
    )
    assert kp.audit("them/clips", tmp_path / "audit", cache_dir=tmp_path).clips == 4
