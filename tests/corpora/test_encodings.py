"""The `encoding` option in every reader of transcripts, and the encodings of XML."""

import io
import tarfile

import pytest

from klaam_pipeline import InputError
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.parsing.plain_text import read_text
from klaam_pipeline.lm.sentences import read_sentences
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.tasks import score_files
from tests import miniatures
from tests.corpora.reading import read, read_all
from tests.making import write

SENTENCE = "أهلا بكم"

REMARK = "<!-- أهلا بكم في هذه الحلقة الجديدة من البرنامج، ونبدأ بآخر الأخبار -->"  # enough to guess by
FORMATS = {
    "table": {"list.csv": f"الملف,النص\na.wav,{SENTENCE}"},
    "pairs": {"list.csv": f"a.wav|{SENTENCE}"},
    "jsonl": {"list.jsonl": f'{{"audio": "a.wav", "text": "{SENTENCE}"}}'},
    "kaldi": {"text": f"a {SENTENCE}", "wav.scp": "a a.wav"},
    "lhotse": {
        "cuts.jsonl": f'{{"supervisions": [{{"start": 0, "duration": 1, "text": "{SENTENCE}"}}], '
        '"recording": {"id": "a", "sources": [{"type": "file", "channels": [0], "source": "a.wav"}]}}'
    },
    "subtitles": {"a.srt": f"1\n00:00:01,000 --> 00:00:02,000\n{SENTENCE}"},
    "textgrid": {"a.TextGrid": f'"ooTextFile" "TextGrid" 0 9 1 "IntervalTier" "text" 0 9 1 0 1 "{SENTENCE}"'},
    "stm": {"a.stm": f"a 1 sara 0 1 {SENTENCE}"},
    "ctm": {"a.ctm": "a 1 0 1 أهلا\na 1 1 1 بكم"},
    "sidecar": {"a.txt": SENTENCE},
}


def write_format(folder, format, encoding):
    write(folder / "a.wav", "")
    for name, text in FORMATS[format].items():
        write(folder / name, text.encode(encoding))


def complaints(folder):
    """Return the messages about a corpus, whether it is refused whole or file by file."""
    try:
        return "\n".join(map(str, read_all(folder)))
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("encoding", ["utf-16-be", "iso-8859-6"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_is_detected_and_read_in_a_named_encoding(tmp_path, format, encoding):
    write_format(tmp_path, format, encoding)
    segments, rejected = read(tmp_path, encoding=encoding)
    assert [segment.references for segment in segments] == [(SENTENCE,)]
    assert rejected == []


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_is_read_in_utf16_without_a_byte_order_mark(tmp_path, format):
    write_format(tmp_path, format, "utf-16-le")
    segments, _ = read(tmp_path)
    assert [segment.references for segment in segments] == [(SENTENCE,)]


@pytest.mark.parametrize("name", miniatures.CORPORA)
def test_every_named_corpus_is_read_in_a_named_encoding(tmp_path, name):
    miniatures.CORPORA[name](tmp_path)
    in_utf8 = read(tmp_path)
    for file in tmp_path.rglob("*"):
        if file.is_file() and file.suffix not in (".wav", ".mp3"):
            write(file, file.read_text(encoding="utf-8").encode("utf-16-le"))
    assert read(tmp_path, encoding="utf-16-le") == in_utf8


def test_webdataset_text_is_read_in_a_named_encoding(tmp_path):
    with tarfile.open(tmp_path / "0.tar", "w") as shard:
        for name, content in {"a.wav": b"", "a.txt": SENTENCE.encode("cp720")}.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            shard.addfile(member, io.BytesIO(content))
    segments, _ = read(tmp_path, encoding="cp720")
    assert segments[0].references == (SENTENCE,)


def test_a_table_in_an_unreadable_encoding_is_not_skipped_among_others(tmp_path):
    write_format(tmp_path, "table", "utf-8")
    write(tmp_path / "more.csv", "audio,text\r\nb.wav,نعم".encode("iso-8859-6"))
    with pytest.raises(InputError, match=r"more\.csv: .*--encoding"):
        read(tmp_path)


def test_an_unknown_encoding_is_refused_before_any_file_is_read(tmp_path):
    write_format(tmp_path, "sidecar", "utf-8")
    with pytest.raises(InputError, match="encoding is 'zip', which is not a known text encoding"):
        read(tmp_path, encoding="zip")


@pytest.mark.parametrize(
    ("declared", "encoding"),
    [
        ("windows-1256", "cp1256"),
        ("ISO-8859-6", "iso-8859-6"),
        ("utf-16", "utf-16"),
        ("utf-16", "utf-16-be"),
        ("utf-32", "utf-32"),
        # Declarations that are wrong:
        ("windows-1256", "utf-8"),
        ("utf-8", "cp1256"),
        ("iso-8859-1", "cp1256"),
        ("utf-8", "utf-16"),
        ("utf-16", "utf-8-sig"),
        ("no-such", "utf-8"),
    ],
)
def test_xml_is_read_whatever_encoding_it_declares(tmp_path, declared, encoding):
    write(tmp_path / "a.wav", "")
    write(tmp_path / "a.xml", (miniatures.xml("a").replace("utf-8", declared) + REMARK).encode(encoding))
    segments, rejected = read(tmp_path)
    assert [segment.references[0] for segment in segments] == [text for *_, text in miniatures.LINES]
    assert rejected == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_xml_keeps_its_line_numbers_below_leading_blank_lines(tmp_path, encoding):
    write(tmp_path / "a.wav", "")
    write(tmp_path / "a.xml", f"\n\n{miniatures.xml('a')}".encode(encoding))
    segments, _ = read(tmp_path)
    assert [segment.origin.line for segment in segments] == [7, 8]


def test_xml_in_damaged_utf8_is_rejected_with_its_line(tmp_path):
    write(tmp_path / "a.xml", miniatures.xml("a").encode().replace("يا".encode(), b"\xd9"))
    assert complaints(tmp_path).startswith("a.xml:6: is not valid utf-8")


def test_scoring_reads_a_utf8_hypothesis_beside_a_reference_in_a_named_encoding(tmp_path):
    hypothesis = write(tmp_path / "hypothesis", "a أهلا بك")
    reference = write(tmp_path / "reference", f"a {SENTENCE}".encode("utf-16-le"))
    assert score_files(hypothesis, [reference], ScoringRules(), encoding="utf-16-le")["wer"] == 0.5


@pytest.mark.parametrize("text", ["نعم\nلا", "u1 نعم\nu2 لا"])
def test_language_model_text_is_read_in_a_named_encoding(tmp_path, text):
    file = write(tmp_path / "text", text.encode("utf-16-be"))
    assert read_sentences(str(file), "train", CorpusOptions(encoding="utf-16-be")) == ["نعم", "لا"]


def test_text_to_align_is_read_in_a_named_encoding(tmp_path):
    file = write(tmp_path / "text", SENTENCE.encode("cp720"))
    assert read_text(file, "auto", encoding="cp720") == [SENTENCE]
