"""Read the XML transcript of one programme, in the schema of MGB-2 and QASR."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from xml.sax.saxutils import unescape

from klaam_pipeline.corpora.parsing.audio_pairs import reject_unreadable
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds, span_id
from klaam_pipeline.corpora.parsing.word_times import WrittenWord, complete_times
from klaam_pipeline.corpora.parsing.xml_tree import Element, parse_xml
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import AudioRef, Origin, Reason, Row, RowError, Segment

_PREFERRED_ANNOTATIONS = ("transcript_manual", "transcript_align")


def read_xml(source: Source, file: Path) -> Iterator[Row]:
    """Yield a row for each segment of the programme, or one rejection if the file cannot be parsed."""
    file_name = source.relative(file)
    try:
        document = parse_xml(file, source.encoding)
    except InputError as error:
        yield reject_unreadable(source, file, error)
        return
    segments = _best_annotation(document)
    if not segments:
        yield Origin(file_name).reject("", Reason.NO_TEXT, "has no segments; download it again, or remove it")
    _convert_words(source, file, segments)
    split = source.split_of(file, by_name=False)
    locate = cache(partial(source.audio.named, file.stem, file, otherwise=_audio_name(document)))
    for segment in segments:
        origin = Origin(file_name, segment.line)
        try:
            audio = locate()
            _require_low_wmer(segment, source.options.max_wmer)
            yield _to_segment(segment, origin, split, audio)
        except RowError as error:
            yield error.at(origin, segment.attributes.get("id", ""))


def _best_annotation(document: Element) -> list[Element]:
    """Return the segments of one annotation. The others in the file are other versions of the same speech."""
    annotations: dict[str, list[Element]] = defaultdict(list)
    for group in document.find_all("segments"):
        annotations[group.attributes.get("annotation_id", "")] += group.find_all("segment")
    for name in [*_PREFERRED_ANNOTATIONS, *annotations]:
        if annotations.get(name):
            return annotations[name]
    return list(document.find_all("segment"))


def _audio_name(document: Element) -> str:
    recording = next(document.find_all("recording"), None)
    return Path(recording.attributes.get("filename", "")).name if recording else ""


def _words_of(segment: Element) -> list[Element]:
    return [word for word in segment.find_all("element") if word.attributes.get("type", "word") == "word"]


def _convert_words(source: Source, file: Path, segments: list[Element]) -> None:
    """Put the text of every word into its native script, in place."""
    words = [word for segment in segments for word in _words_of(segment)]
    # Buckwalter's < > & are escaped twice.
    texts = [unescape(word.text.strip(), {"&apos;": "'"}) for word in words]
    for word, text in zip(words, source.in_native_script(file, texts), strict=True):
        word.content = [text]


def _require_low_wmer(segment: Element, max_wmer: float) -> None:
    """Reject a segment by its word matching error rate, which says how far its text is from its speech."""
    wmer = segment.attributes.get("wmer") or "0"
    try:
        is_low = float(wmer) <= max_wmer
    except ValueError:
        raise RowError(f"its WMER is {wmer!r}; give a number") from None
    if not is_low:
        message = f"its WMER is {wmer}, over max_wmer ({max_wmer:g}); raise that to keep it"
        raise RowError(message, Reason.FILTERED)


def _to_segment(segment: Element, origin: Origin, split: str, audio: AudioRef) -> Segment:
    start, end = _times(segment)
    recording = audio.path.stem
    words = [word for word in _words_of(segment) if word.text]
    speaker = segment.attributes.get("who")
    return Segment(
        id=segment.attributes.get("id") or span_id(recording, start, end),
        origin=origin,
        split=split,
        recording=recording,
        audio=audio,
        start=start,
        end=end,
        references=(" ".join(word.text for word in words),),
        speaker=f"{recording}/{speaker}" if speaker else "",  # speakers are numbered anew in each programme
        words=complete_times([_written_word(word) for word in words], start, end),
    )


def _written_word(word: Element) -> WrittenWord:
    if word.attributes.get("starttime") and word.attributes.get("endtime"):
        return WrittenWord(word.text, *_times(word))
    return WrittenWord(word.text, None, None)


def _times(element: Element) -> tuple[float, float]:
    start = parse_seconds(element.attributes.get("starttime", ""))
    end = parse_seconds(element.attributes.get("endtime", ""))
    return start, end
