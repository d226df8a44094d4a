"""Text without times: a plain file, or the words of subtitles."""

from pathlib import Path

from klaam_pipeline.corpora.parsing.srt_vtt import new_lines, parse_cues
from klaam_pipeline.files import read_lines
from klaam_pipeline.text.buckwalter import is_buckwalter, to_arabic


def read_text(file: Path, script: str, *, encoding: str | None = None) -> list[str]:
    """Its lines or cues, in their native script."""
    lines = read_lines(file, encoding=encoding)
    if file.suffix.lower() in (".srt", ".vtt"):
        lines = [" ".join(own) for own in new_lines([cue.lines for cue in parse_cues(lines)])]
    return in_native_script(file, lines, script)


def in_native_script(file: Path, texts: list[str], script: str) -> list[str]:
    named_so = ".bw" in file.name.lower() or file.parent.name.lower() == "bw"
    converts = is_buckwalter(texts, expected=named_so) if script == "auto" else script == "buckwalter"
    return list(map(to_arabic, texts)) if converts else texts
