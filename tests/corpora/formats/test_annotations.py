"""STM, CTM, TextGrid, and text files beside clips."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline import InputError
from klaam_pipeline.corpora.parsing.textgrid_tiers import parse_tiers
from tests.corpora.reading import read
from tests.making import write


def textgrid(tiers, long=True):
    """Return a TextGrid with these interval tiers, after a point tier that must be skipped."""

    def line(label, value):
        value = '"{}"'.format(value.replace('"', '""')) if isinstance(value, str) else value
        return f"{label} = {value}" if long else str(value)

    lines = [
        'File type = "ooTextFile"',
        'Object class = "TextGrid"',
        line("xmin", 0),
        line("xmax", 99),
        "<exists>",
    ]
    lines.append(line("size", len(tiers) + 1))
    lines += [
        line("class", "TextTier"),
        line("name", "marks"),
        "0",
        "99",
        line("points: size", 1),
        "1e-3",
        '"x"',
    ]
    for name, intervals in tiers.items():
        lines += [
            line("class", "IntervalTier"),
            line("name", name),
            "0",
            "99",
            line("intervals: size", len(intervals)),
        ]
        for number, (start, end, text) in enumerate(intervals, start=1):
            if long:
                lines.append(f"intervals [{number}]:")
            lines += [line("xmin", start), line("xmax", end), line("text", text)]
    return "\n".join(lines)


def spans(segments):
    return [(segment.start, segment.end, segment.speaker, *segment.references) for segment in segments]


@given(
    st.lists(st.tuples(st.floats(0, 99), st.floats(0, 99), st.text('ا"1![]=', min_size=1)), max_size=5),
    st.booleans(),
)
def test_both_forms_of_textgrid_come_back_as_written(intervals, long):
    (tier,) = parse_tiers(textgrid({"t 1": intervals}, long))
    assert tier.name == "t 1"
    assert [(interval.start, interval.end, interval.text) for interval in tier.intervals] == intervals


@pytest.mark.parametrize("size", [0, 1, 7])
def test_a_textgrid_tier_with_a_wrong_size_is_read_whole(size):
    tiers = {"sara": [(0, 1, "أهلا"), (1, 99, "بكم")], "omar": [(0, 99, "نعم")]}
    text = textgrid(tiers).replace("intervals: size = 2", f"intervals: size = {size}")
    texts = [[interval.text for interval in tier.intervals] for tier in parse_tiers(text)]
    assert texts == [["أهلا", "بكم"], ["نعم"]]


def test_textgrid_tiers_name_their_speakers(tmp_path):
    write(tmp_path / "a.wav", "")
    tiers = {"sara": [(0, 1, ""), (1, 2, "أهلا\nبكم")], "omar": [(1, 2, "نعم")], "phones": [(1, 2, "a")]}
    write(tmp_path / "a.TextGrid", textgrid(tiers).encode("utf-16"))
    assert spans(read(tmp_path)[0]) == [(1, 2, "sara", "أهلا بكم"), (1, 2, "omar", "نعم")]
    assert spans(read(tmp_path, tier="Omar")[0]) == [(1, 2, "omar", "نعم")]


def test_textgrid_word_tiers_are_grouped_at_pauses_and_a_cut_file_is_named(tmp_path):
    words = [(0, 1, "sil"), (1, 2, ">hlA"), (2, 2.1, "sp"), (2.1, 3, "bkm"), (4, 5, "nEm")]
    content = textgrid({"sara - words": words, "": [(0, 9, "a remark")]}, long=False)
    for name, text in (("a", content), ("b", content[:-30])):
        write(tmp_path / f"{name}.wav", "")
        write(tmp_path / f"{name}.textgrid", text)
    segments, rejected = read(tmp_path)
    assert spans(segments) == [(1, 3, "sara", "أهلا بكم"), (4, 5, "sara", "نعم")]
    assert [(file, reason) for file, _, reason in rejected] == [("b.textgrid", "malformed_row")]


def test_stm_labels_channels_and_ignored_spans(tmp_path):
    write(tmp_path / "call.sph", "")
    write(tmp_path / "show.wav", "")
    rows = [
        ";; a comment",
        "call A sara 1 2 <o,f0,female> >hlA bkm",
        "call B omar 1 2 <yh> nEm",
        "show 0 unknown 0 3 <lY AllqA'",
        "show 0 x 3 4 IGNORE_TIME_SEGMENT_IN_SCORING",
        "show 0 x 4",
    ]
    write(tmp_path / "dev.stm", "\n".join(rows))
    segments, rejected = read(tmp_path)
    assert spans(segments) == [
        (1, 2, "sara", "أهلا بكم"),
        (1, 2, "omar", "إيهأ نعم"),
        (0, 3, "", "إلى اللقاء"),
    ]
    assert [(segment.split, segment.audio.channel) for segment in segments] == [
        ("dev", 1),
        ("dev", 2),
        ("dev", None),
    ]
    assert rejected == [("dev.stm", 5, "filtered"), ("dev.stm", 6, "malformed_row")]


def test_ctm_utterances_and_one_that_lost_a_word(tmp_path):
    write(tmp_path / "a.wav", "")
    rows = [
        "a 1 1 0.5 أهلا 0.9",
        "a 1 1.6 0.4 بكم",
        "a 1 5 0.3 إلى",
        "a 1 x 0.2 هذا",
        "a 1 5.5 0.5 اللقاء",
        "b 1 0 1 لا",
    ]
    write(tmp_path / "words.ctm", "\n".join(rows))
    segments, rejected = read(tmp_path)
    assert spans(segments) == [(1, 2, "", "أهلا بكم")]
    assert [row[1:] for row in rejected] == [(3, "malformed_row"), (4, "malformed_row"), (6, "missing_audio")]


def test_sidecar_text_beside_each_clip(tmp_path):
    for name in ("train/a.wav", "train/blood test.MP3", "dev/a.wav", "dev/lonely.wav"):
        write(tmp_path / name, "")
    texts = {
        "train/a.txt": "mn",
        "train/blood test.LAB": ">hlA\nbkm",
        "dev/a.txt": "nEm",
        "dev/b.txt": "lA",
        "dev/README.txt": "Notes",
    }
    for name, text in texts.items():
        write(tmp_path / name, text)
    segments, rejected = read(tmp_path)
    assert [(segment.id, segment.split, *segment.references) for segment in segments] == [
        ("dev/a", "dev", "نعم"),
        ("train/a", "train", "من"),
        ("train/blood_test", "train", "أهلا بكم"),
    ]
    assert rejected == [("dev/b.txt", 1, "missing_audio"), ("dev/lonely.wav", 0, "no_text")]


def test_a_second_format_is_a_copy_beside_the_first_and_another_corpus_elsewhere(tmp_path, caplog):
    write(tmp_path / "one/a.wav", "")
    write(tmp_path / "one/a.TextGrid", textgrid({"text": [(1, 2, "نعم")]}))
    write(tmp_path / "one/a.lab", "لا")
    assert spans(read(tmp_path)[0]) == [(1, 2, "", "نعم")]
    assert "--format sidecar would read one/a.lab" in caplog.text
    write(tmp_path / "two/a.stm", "")
    with pytest.raises(InputError, match=r"several formats \(textgrid, stm\).*--format"):
        read(tmp_path)
