"""How well a teacher's confidence foretells its errors, on a transcribed dev set."""

from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.evaluation.evaluate import read_longest_first
from klaam_pipeline.inference.any_decoder import AnyDecoder
from klaam_pipeline.pseudo_labels.confidence import confidence_of, transcribe_each
from klaam_pipeline.report.pseudo_label_page import DevClip, error_curve
from klaam_pipeline.scoring import edits

_WANTED_SHARE_OF_CER = 0.75
_MIN_KEPT_SHARE = 1 / 3  # of the dev set's characters


def measure_dev_clips(teacher: AnyDecoder, corpus: ClipSet) -> list[DevClip]:
    """Return the confidence and the errors of each clip for which the teacher would give a label."""
    clips = []
    references = corpus.column("text")
    rows, samples = read_longest_first(corpus)
    for row, transcript in zip(rows, transcribe_each(teacher, samples), strict=True):
        counts = edits.count_characters(teacher.rules(references[row]), teacher.rules(transcript.text))
        if transcript.words and counts.length:
            clips.append((confidence_of(transcript), counts.errors, counts.length))
    return clips


def suggest_threshold(dev_clips: list[DevClip]) -> float | None:
    """Return the lowest threshold that takes a quarter off the CER, or else the best that keeps a third."""
    curve = [point for point in error_curve(dev_clips) if point.kept_share >= _MIN_KEPT_SHARE]
    if not curve:
        return None
    good = [point for point in curve if point.cer <= _WANTED_SHARE_OF_CER * curve[0].cer]
    return (good[0] if good else min(curve, key=lambda point: point.cer)).threshold
