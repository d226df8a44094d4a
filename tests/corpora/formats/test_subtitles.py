import pytest
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline.corpora.parsing.srt_vtt import parse_cues
from tests.corpora.reading import read
from tests.making import write


def srt(*texts):
    """Return an SRT file that shows each text for one second."""
    return "".join(
        f"{start + 1}\n00:00:0{start},000 --> 00:00:0{start + 1},000\n{text}\n\n"
        for start, text in enumerate(texts)
    )


@pytest.fixture
def read_subtitles(tmp_path):
    def run(content, name="a.srt"):
        write(tmp_path / "a.wav", "")
        write(tmp_path / name, content)
        segments, rejected = read(tmp_path)
        return [segment.references[0] for segment in segments], [row[1:] for row in rejected]

    return run


def test_markup_goes_and_words_stay(read_subtitles):
    content = srt('{\\an8}<i>أهلا</i>\n<font color="red">بكم</font>', "2024", "<UNK> &amp; نعم")
    texts, rejected = read_subtitles(content)
    assert texts == ["أهلا بكم", "2024", "<UNK> & نعم"]
    assert rejected == []


def test_buckwalter_is_not_taken_for_markup(read_subtitles):
    texts, rejected = read_subtitles(srt("m&ltq <lY >hlh"))
    assert texts == ["مؤلتق إلى أهله"]
    assert rejected == []


def test_webvtt_notes_names_and_voices(tmp_path):
    write(tmp_path / "test/My Show.MP3", "")
    content = (
        "WEBVTT\nKind: captions\n\nSTYLE\n::cue {color: red}\n\nintro\n00:01.000 --> 01:02.500 align:start\n"
        "<v Sara>أهلا<00:00:01.500><c> بكم</c>\n\nNOTE not speech\nnor this\n\n"
        "second\n01:00:00.000 --> 01:00:01.000\nنعم\n"
    )
    write(tmp_path / "test/my show.ar.vtt", content)
    segments, rejected = read(tmp_path)
    assert not rejected
    assert [
        (segment.id, segment.split, segment.origin.line, segment.references, segment.speaker)
        for segment in segments
    ] == [
        ("test/My_Show_1.000_62.500", "test", 8, ("أهلا بكم",), "Sara"),
        ("test/My_Show_3600.000_3601.000", "test", 15, ("نعم",), ""),
    ]


def test_rolling_captions_give_each_line_once(read_subtitles):
    texts, rejected = read_subtitles(srt("أ", "<c>أ</c>\nب", "ب\nج"))
    assert texts == ["أ", "ب", "ج"]
    assert rejected == []


def test_youtubes_in_between_cues_are_rejected_as_repeated_captions(read_subtitles):
    content = "WEBVTT\n\n" + srt(" \nأ", "أ\n ", "أ\nب", "ب\n ", "ب\nب").replace(",", ".")
    texts, rejected = read_subtitles(content, "a.vtt")
    assert texts == ["أ", "ب", "ب"]
    assert rejected == [(9, "repeated_caption"), (19, "repeated_caption")]


def test_a_real_repetition_survives(read_subtitles):
    texts, rejected = read_subtitles(srt("لا", "لا", "أ\nب", "ج\nد"))
    assert texts == ["لا", "لا", "أ ب", "ج د"]
    assert rejected == []


@pytest.mark.parametrize(
    "time_line", ["00:00:01,000 --> 00:0x:02,000", "00:00:01,000 00:00:02,000", "00:00:01,000 -->", "?"]
)
def test_a_mistyped_cue_does_not_leak_into_the_one_before(read_subtitles, time_line):
    texts, rejected = read_subtitles(srt("أ", "ب", "ج").replace("00:00:01,000 --> 00:00:02,000", time_line))
    assert texts == ["أ", "ج"]
    assert [reason for _, reason in rejected] == ["malformed_row"]


def test_files_without_a_partner_are_named(tmp_path):
    for name in ("a.wav", "lonely.wav", "._a.wav", "._a.srt", "bad.wav"):
        write(tmp_path / name, "")
    for name in ("a.ar.srt", "a.en.srt", "orphan.srt", "other/a.ar.srt"):
        write(tmp_path / name, srt("نعم"))
    write(tmp_path / "bad.srt", b"\x01\x02\x03\x04\x00")
    segments, rejected = read(tmp_path)
    assert [segment.origin.file for segment in segments] == ["a.ar.srt"]
    assert rejected == [
        ("a.en.srt", 0, "duplicate"),
        ("bad.srt", 0, "malformed_row"),
        ("lonely.wav", 0, "no_text"),
        ("orphan.srt", 2, "missing_audio"),
        ("other/a.ar.srt", 2, "missing_audio"),
    ]


@given(st.lists(st.lists(st.text("ابج12", min_size=1), min_size=1, max_size=3), max_size=9), st.booleans())
def test_cues_come_back_as_written(cues, blank_lines):
    content = srt(*map("\n".join, cues))
    lines = (content if blank_lines else content.replace("\n\n", "\n")).split("\n")
    assert [list(cue.lines) for cue in parse_cues(lines)] == cues


def timed(*cues):
    """Return an SRT file of (start, end, text), with times under a minute."""
    return "".join(f"00:00:{start:06.3f} --> 00:00:{end:06.3f}\n{text}\n\n" for start, end, text in cues)


def spans(tmp_path, content, name="a.srt"):
    write(tmp_path / "a.wav", "")
    write(tmp_path / name, content)
    segments, _ = read(tmp_path)
    return [(row.start, row.end, row.references[0], row.speaker) for row in segments]


def test_automatic_cues_end_where_the_next_begins(tmp_path):
    content = timed((0, 4, "واحد"), (2, 6, "اثنان"), (4, 8, "ثلاثة"), (6, 9, "أربعة"))
    assert [span[:2] for span in spans(tmp_path, content)] == [(0, 2), (2, 4), (4, 6), (6, 9)]


def test_one_overlap_is_two_people_talking(tmp_path):
    content = timed((0, 3, "واحد"), (2, 4, "اثنان"), (5, 6, "ثلاثة"), (7, 9, "أربعة"))
    assert spans(tmp_path, content)[0][:2] == (0, 3)


def test_highlighted_words_are_one_sentence(tmp_path):
    content = timed(
        (1, 2, "<u>نعم</u> لا"), (2, 2.5, "نعم لا"), (2.5, 3, "نعم <u>لا</u>"), (4, 5, "<u>ربما</u>")
    )
    assert spans(tmp_path, content) == [(1, 3, "نعم لا", ""), (4, 5, "ربما", "")]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["[SPEAKER_00]: نعم", "Speaker 2: لا"], [("نعم", "SPEAKER_00"), ("لا", "Speaker 2")]),
        (["سارة: نعم", "علي: لا", "سارة: بلى"], [("نعم", "سارة"), ("لا", "علي"), ("بلى", "سارة")]),
        (["قال: نعم", "قال: لا"], [("قال: نعم", ""), ("قال: لا", "")]),
    ],
)
def test_speakers_labels_leave_the_text(tmp_path, texts, expected):
    assert [span[2:] for span in spans(tmp_path, srt(*texts))] == expected


def test_a_blank_line_in_a_cue_loses_no_text(read_subtitles):
    assert read_subtitles(srt("أهلا\n\nبكم", "{i}نعم{/i}")) == (["أهلا بكم", "نعم"], [])


def test_ruby_text_is_not_spoken(read_subtitles):
    content = "WEBVTT\n\n00:01.000 --> 00:02.000\n<ruby>كتب<rt>kataba</rt></ruby> الولد\n"
    assert read_subtitles(content, "a.vtt") == (["كتب الولد"], [])


def test_inline_times_become_word_times(tmp_path):
    write(tmp_path / "a.wav", "")
    write(tmp_path / "a.vtt", "WEBVTT\n\n00:01.000 --> 00:03.000\nنعم<00:00:02.000><c> لا</c>\n")
    (segment,), _ = read(tmp_path)
    assert [(word.text, word.start, word.end) for word in segment.words] == [("نعم", 1, 2), ("لا", 2, 3)]


def test_the_original_captions_come_before_a_translation(tmp_path):
    write(tmp_path / "a.ar.srt", srt("مترجم"))
    assert spans(tmp_path, srt("أصلي"), "a.ar-orig.srt") == [(0, 1, "أصلي", "")]
