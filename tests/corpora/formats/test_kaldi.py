from tests.corpora.reading import read
from tests.making import write


def test_kaldi_segments_speakers_and_splits(tmp_path):
    audio = write(tmp_path / "wav/حلقة one.wav", "")
    for split in ("train", "dev"):
        write(tmp_path / f"data/{split}/wav.scp", "r wav/حلقة one.wav\n")
        write(tmp_path / f"data/{split}/segments", "u1 r 1.5 3\nu2\tr\t4 -1\n")
        write(tmp_path / f"data/{split}/text", "u2 mrHbA\nu1 >hlA bkm\n")
        write(tmp_path / f"data/{split}/utt2spk", "u1 sara\n")
    segments, rejected = read(tmp_path)
    assert not rejected
    assert [
        (
            segment.id,
            segment.split,
            segment.audio.file,
            segment.start,
            segment.end,
            segment.references,
            segment.speaker,
        )
        for segment in segments
    ] == [
        ("u1", "dev", audio, 1.5, 3, ("أهلا بكم",), "sara"),
        ("u2", "dev", audio, 4, None, ("مرحبا",), ""),
        ("train/u1", "train", audio, 1.5, 3, ("أهلا بكم",), "sara"),
        ("train/u2", "train", audio, 4, None, ("مرحبا",), ""),
    ]


def test_a_moved_corpus_without_segments(tmp_path):
    audio = write(tmp_path / "wav/a.WAV", "")
    write(tmp_path / "wav.scp", "a C:\\old\\wav\\a.wav\n")
    write(tmp_path / "text", "a stop now\n")
    (segment,), _ = read(tmp_path)
    assert segment.audio.file == audio
    assert segment.start == 0
    assert segment.end is None
    assert segment.references == ("stop now",)


def test_another_speakers_file_of_the_same_name_does_not_stand_in_for_a_missing_file(tmp_path):
    write(tmp_path / "sara/1.wav", "")
    write(tmp_path / "wav.scp", "a omar/1.wav\n")
    write(tmp_path / "text", "a نعم\n")
    segments, rejected = read(tmp_path)
    assert segments == []
    assert rejected == [("wav.scp", 1, "missing_audio")]


def test_every_bad_row_is_accounted_for_and_no_command_runs(tmp_path):
    write(tmp_path / "a.wav", "")
    write(tmp_path / "wav.scp", f"a a.wav\ngone gone.wav\npiped touch {tmp_path}/ran |\n")
    spans = [
        "ok a 0 1",
        "ok a 1 2",
        "u1 a 1",
        "u2 a x 2",
        "u3 a 2 1",
        "u4 gone 0 1",
        "u5 piped 0 1",
        "u6 b 0 1",
    ]
    ids = ["ok", "u1", "u2", "u3", "u4", "u5", "u6", "u9", "stray"]
    write(tmp_path / "segments", "\n".join([*spans, "u7 a 0 1", "u8 a 0 1", "u9 a nan 1"]))
    write(tmp_path / "text", "".join(f"{id} نعم\n" for id in ids) + "u8\n")
    segments, rejected = read(tmp_path)
    assert [segment.id for segment in segments] == ["ok"]
    reasons = [
        "duplicate",
        *["malformed_row"] * 2,
        "bad_times",
        *["missing_audio"] * 3,
        *["no_text"] * 2,
        "malformed_row",
    ]
    assert rejected == [
        *(("segments", line, reason) for line, reason in enumerate(reasons, 2)),
        ("text", 9, "missing_audio"),
    ]
    assert not (tmp_path / "ran").exists()


def test_the_fifth_field_of_segments_is_a_channel_from_0(tmp_path):
    write(tmp_path / "a.wav", "")
    write(tmp_path / "wav.scp", "a a.wav\n")
    write(tmp_path / "segments", "u1 a 0 1 0\nu2 a 1 2 1\n")
    write(tmp_path / "text", "u1 نعم\nu2 لا\n")
    assert [segment.audio.channel for segment in read(tmp_path)[0]] == [1, 2]
