"""Read text without times: a plain file, or the words of subtitles."""

from pathlib import Path

from klaam_pipeline.corpora.parsing.srt_vtt import new_lines, parse_cues
from klaam_pipeline.files import read_lines
from klaam_pipeline.text.buckwalter import in_native_script


def read_text(file: Path, script: str, *, encoding: str | None = None) -> list[str]:
    """Return the lines of a text file, or the cues of an SRT or WebVTT file, in their native script."""
    lines = read_lines(file, encoding=encoding)
    if file.suffix.lower() in (".srt", ".vtt"):
        shown_lines = [cue.lines for cue in parse_cues(lines)]
        lines = [" ".join(added_lines) for added_lines in new_lines(shown_lines)]
    return in_native_script(file, lines, script)
