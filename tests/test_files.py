"""Reading text files: encodings, line endings and size limits."""

import codecs

import pytest

from klaam_pipeline import InputError
from klaam_pipeline.files import peek_lines, read_lines
from tests.making import write

LINES = ["a1 مرحبا بكم", "a2 إلى اللقاء"]
TEXT = "\n".join(LINES)
WIDE_ENCODINGS = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def with_mark(text, encoding):
    return f"\ufeff{text}".encode(encoding)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1256"])
def test_encodings_and_line_endings(tmp_path, encoding, ending):
    file = write(tmp_path / "text", ending.join(LINES).encode(encoding))
    assert read_lines(file) == LINES
    assert peek_lines(file) == LINES


@pytest.mark.parametrize("named", [None, "utf-16", "cp720"])
@pytest.mark.parametrize("encoding", ["utf-8", *WIDE_ENCODINGS])
def test_a_byte_order_mark_decides_the_encoding(tmp_path, encoding, named):
    file = write(tmp_path / "text", with_mark(TEXT, encoding))
    assert read_lines(file, encoding=named) == LINES


@pytest.mark.parametrize("encoding", ["cp1256", "iso8859-6"])
def test_a_guessed_code_page_gets_a_warning_unless_it_is_named(tmp_path, caplog, encoding):
    line = "أهلا بكم في هذه الحلقة الجديدة من البرنامج"
    file = write(tmp_path / "text", line.encode(encoding))
    assert read_lines(file, encoding=encoding) == [line]
    assert caplog.text == ""
    assert read_lines(file) == [line]
    assert f"reading it as {encoding} (--encoding" in caplog.text


@pytest.mark.parametrize(
    ("text", "encoding"), [("أهلا بكم", "iso-8859-6"), ("نعم", "cp720"), ("مرحبا", "utf-16-le")]
)
def test_an_unsure_guess_is_refused_until_the_encoding_is_named(tmp_path, text, encoding):
    file = write(tmp_path / "text", text.encode(encoding))
    with pytest.raises(InputError, match=r"its encoding is not clear.*--encoding"):
        read_lines(file)
    assert read_lines(file, encoding=encoding) == [text]


@pytest.mark.parametrize("encoding", ["iso-8859-6", "cp720", *WIDE_ENCODINGS])
def test_a_named_encoding_is_read_and_leaves_utf8_files_alone(tmp_path, encoding):
    assert read_lines(write(tmp_path / "named", TEXT.encode(encoding)), encoding=encoding) == LINES
    assert read_lines(write(tmp_path / "utf8", TEXT), encoding=encoding) == LINES


@pytest.mark.parametrize("line", ["utt1 w+AlY Albyt", "a Hq~{lbyt~}", "mrHbA bkm\x1a", "# coding: cp720 نعم"])
def test_utf8_that_resembles_another_encoding_is_read_unchanged(tmp_path, line):
    assert read_lines(write(tmp_path / "text", f"{line}\n")) == [line, ""]


def test_a_code_page_is_not_misread_as_the_utf16_that_is_named(tmp_path):
    with pytest.raises(InputError, match="its encoding is not clear"):
        read_lines(write(tmp_path / "text", "مرحبا\n".encode("cp1256")), encoding="utf-16")


@pytest.mark.parametrize("encoding", WIDE_ENCODINGS)
def test_utf16_and_utf32_need_no_byte_order_mark(tmp_path, encoding):
    assert read_lines(write(tmp_path / "text", TEXT.encode(encoding))) == LINES


@pytest.mark.parametrize(
    ("content", "named", "expected"),
    [
        (TEXT.encode("cp1256"), "utf-8", "utf-8"),
        (TEXT.encode("cp1256"), "ascii", "ascii"),
        (with_mark(TEXT, "utf-16-le")[:-1], None, "utf-16-le"),
        (codecs.BOM_UTF8 + TEXT.encode("cp1256"), None, "utf-8"),
    ],
)
def test_a_file_that_is_not_in_its_named_or_marked_encoding_is_refused(tmp_path, content, named, expected):
    advice = "save the whole file as UTF-8" if content.startswith(codecs.BOM_UTF8) else "--encoding"
    with pytest.raises(InputError, match=rf"text:\d: is not valid {expected};.*{advice}"):
        read_lines(write(tmp_path / "text", content), encoding=named)


@pytest.mark.parametrize("name", ["utf-9", "base64", "rot13", "unicode_escape", "undefined", "a\0"])
def test_a_name_that_is_no_text_encoding_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="not a known text encoding"):
        read_lines(write(tmp_path / "text", TEXT), encoding=name)


@pytest.mark.parametrize("named", [None, "cp720"])
@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ("a مرحبا\nb بكم".encode()[:-1], "--encoding"),
        ("a نعم\n".encode() + TEXT.encode("cp1256"), "save the whole file as UTF-8"),
    ],
    ids=["cut", "mixed"],
)
def test_damaged_utf8_is_not_misread_in_a_single_byte_encoding(tmp_path, content, advice, named):
    with pytest.raises(InputError, match=rf"text:2: is not valid utf-8;.*{advice}"):
        read_lines(write(tmp_path / "text", content), encoding=named)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16", "utf-32"])
def test_an_empty_file_has_one_empty_line_in_any_encoding(tmp_path, caplog, encoding):
    assert read_lines(write(tmp_path / "text", "".encode(encoding))) == [""]
    assert caplog.text == ""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_peek_that_would_cut_a_character_is_not_misread(tmp_path, encoding):
    for shift in range(9):  # so that the limit falls on every byte of the repeated text
        text = "النص\n" + "a" * shift + "مم😊\n" * 20_000
        peeked = "\n".join(peek_lines(write(tmp_path / "text", text.encode(encoding))))
        assert 10_000 < len(peeked) < len(text)
        assert text.startswith(peeked)


def test_a_line_separator_inside_a_transcript_does_not_end_the_row(tmp_path):
    assert read_lines(write(tmp_path / "text", "a x\u2028y")) == ["a x\u2028y"]


def test_an_oversized_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="over the limit of 3 bytes"):
        read_lines(write(tmp_path / "text", "abcd"), max_bytes=3)
