import json
import re
import tarfile
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from klaam_pipeline import InputError
from tests.corpora.formats.samples import CUES, SAMPLES
from tests.corpora.reading import read
from tests.making import recording, write

ODD_TOKENS = [
    "",
    "\n",
    "\n\n",
    "-1",
    "1e999",
    "9" * 400,
    "nan",
    "null",
    "[]",
    "{}",
    "true",
    '"',
    "<",
    "&",
    "\\ud800",
    "٣",
]


def spans(folder, **options):
    segments, rejected = read(folder, **options)
    assert rejected == []
    return [(segment.start, segment.end, segment.references[0]) for segment in segments]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("format", SAMPLES)
def test_every_format_gives_the_same_cues(tmp_path, format, encoding):
    name, content = SAMPLES[format]
    write(tmp_path / "a.wav", "")
    write(tmp_path / name, content.replace("\n", "\r\n").encode(encoding))
    assert spans(tmp_path) == CUES


@pytest.mark.parametrize("format", SAMPLES)
@settings(max_examples=60)
@given(edits=st.lists(st.tuples(st.integers(0, 999), st.sampled_from(ODD_TOKENS)), min_size=1, max_size=3))
def test_a_mangled_file_gives_sound_segments_or_a_message(tmp_path_factory, format, edits):
    name, content = SAMPLES[format]
    tokens = re.findall(r"[\w.]+|\W", content)
    for position, token in edits:
        tokens[position % len(tokens)] = token
    folder = tmp_path_factory.getbasetemp() / f"mangled {format}"
    write(folder / "a.wav", "")
    write(folder / name, "".join(tokens))
    with suppress(InputError):
        for segment in read(folder)[0]:
            assert 0 <= segment.start < (segment.end or float("inf"))
            assert segment.references[0].encode()


def test_an_elan_tier_that_annotates_another_is_read_when_named(tmp_path):
    write(tmp_path / "a.wav", "")
    write(tmp_path / "a.eaf", SAMPLES["elan"][1])
    assert spans(tmp_path, tier="english") == [(1.0, 2.5, "welcome")]


def test_shar_finds_its_audio_in_the_shards_tar(tmp_path):
    (cut,) = json.loads(SAMPLES["lhotse json"][1])
    cut["recording"]["sources"][0] |= {"type": "shar", "source": ""}
    write(tmp_path / "shar/cuts.000000.jsonl", json.dumps(cut))
    with tarfile.open(tmp_path / "shar/recording.000000.tar", "w") as tar:
        tar.add(recording(tmp_path / "a.flac"), "a.flac")
    assert spans(tmp_path / "shar") == CUES


def test_the_arabic_speech_corpus_is_read_from_its_orthographic_list(tmp_path):
    write(tmp_path / "wav/ARA NORM  0002.wav", "")
    write(tmp_path / "orthographic-transcript.txt", '"ARA NORM  0002.wav" "^m qAl"\n')
    write(tmp_path / "phonetic-transcript.txt", '"ARA NORM  0002.wav" "^ u0 mm a"\n')
    assert spans(tmp_path) == [(0, None, "ثم قال")]


@pytest.mark.parametrize("separator", [",", ";", '"\t"'])
def test_labels_that_a_spreadsheet_saved_again_are_not_taken_for_words(tmp_path, separator):
    write(tmp_path / "a.wav", "")
    write(tmp_path / "a.txt", separator.join(["1.000000", "2.500000", "أهلا"]))
    segments, rejected = read(tmp_path)
    assert segments == []
    assert [(file, line) for file, line, _ in rejected] == [("a.txt", 1)]


def test_one_damaged_label_of_two_costs_only_itself(tmp_path):
    write(tmp_path / "a.wav", "")
    write(tmp_path / "a.txt", "1.0\tn/a\tأهلا\n4.0\t6.0\tبكم\n")
    (segment,), rejected = read(tmp_path)
    assert (segment.start, segment.end, segment.references) == (4, 6, ("بكم",))
    assert [line for _, line, _ in rejected] == [1]


def test_whispers_table_may_have_every_cell_quoted(tmp_path):
    write(tmp_path / "a.wav", "")
    write(tmp_path / "a.tsv", '"start"\t"end"\t"text"\n"1000"\t"2500"\t"قال ""نعم"""\n')
    assert spans(tmp_path) == [(1, 2.5, 'قال "نعم"')]
