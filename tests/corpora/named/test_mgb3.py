from collections import Counter

import pytest

from tests.corpora.reading import read
from tests.making import write

FIRST = "comedy_75_first_12min_0.000_8.190"
SECOND = "comedy_75_first_12min_9.000_12.500"


@pytest.fixture
def corpus(tmp_path):
    write(tmp_path / "wav/comedy_75_first_12min.wav", "")
    write(tmp_path / "adapt.20170322/Ali/text_noverlap.bw", f"{SECOND} <yh @@LATpowder\n{FIRST} >hlA <UNK>\n")
    write(tmp_path / "adapt.20170322/Alaa/text_noverlap", f"{FIRST} أهلا مدر#\n")
    write(tmp_path / "adapt.20170322/Alaa/text_noverlap.bw", f"{FIRST} >hlA mdr\n")
    return tmp_path


def test_annotators_are_merged_in_either_script_with_times_from_the_ids(corpus):
    segments, rejected = read(corpus)
    assert not rejected
    assert [
        (segment.id, segment.split, segment.recording, segment.start, segment.end, segment.references)
        for segment in segments
    ] == [
        (FIRST, "train", "comedy_75_first_12min", 0, 8.19, ("أهلا مدر#", "أهلا <UNK>")),
        (SECOND, "train", "comedy_75_first_12min", 9, 12.5, ("إيه @@LATpowder",)),
    ]


def test_segments_give_the_times_and_a_row_without_text_is_rejected(corpus):
    write(
        corpus / "adapt.20170322/Ali/segments",
        f"{FIRST} comedy_75_first_12min 0.5 8\nsilent comedy_75_first_12min 20 21\n",
    )
    segments, rejected = read(corpus)
    assert [(segment.start, segment.end) for segment in segments] == [(0.5, 8), (9, 12.5)]
    assert rejected == [("adapt.20170322/Ali/segments", 2, "no_text")]


def test_one_annotators_folder_finds_the_audio_above_it(corpus):
    segments, _ = read(corpus / "adapt.20170322/Ali")
    assert [segment.audio.file for segment in segments] == [corpus / "wav/comedy_75_first_12min.wav"] * 2


def test_the_script_can_be_named(corpus):
    assert read(corpus, script="native")[0][1].references == ("<yh @@LATpowder",)


def test_real_annotators(real_data, tmp_path):
    for file in (real_data / "mgb3-dev").glob("text_noverlap.*"):
        write(tmp_path / "dev" / file.name, file.read_bytes())
        ids = [line.split()[0] for line in file.read_text(encoding="utf-8").splitlines()]
        for name in {id.rsplit("_", 2)[0] for id in ids}:
            write(tmp_path / f"wav/{name}.wav", "")
    segments, rejected = read(tmp_path)
    assert not rejected
    assert Counter(len(segment.references) for segment in segments)[4] == 1927
    assert sum(len(segment.references) for segment in segments) == 7999
    assert segments[0].references[0].startswith("أهلا وسهلا")


def test_both_scripts_of_a_real_corpus_agree(real_data, tmp_path):
    source = real_data / "commands/mgb3"
    (tmp_path / "wav").symlink_to(source / "wav")
    for split in ("adapt", "dev"):
        write(tmp_path / split / "A/text_noverlap", (source / split / "Prompt/text_noverlap.bw").read_bytes())

    def summary(path):
        segments, _ = read(path)
        return [
            (segment.id, segment.split, segment.start, segment.end, segment.references)
            for segment in segments
        ]

    from_buckwalter = summary(tmp_path)
    assert len(from_buckwalter) == 389
    assert from_buckwalter == summary(source)
