"""Labelling the recordings that no other process has taken."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from klaam_pipeline.audio import SAMPLE_RATE, AudioError
from klaam_pipeline.audio.inputs import as_recording
from klaam_pipeline.inference import speech
from klaam_pipeline.inference.read_ahead import read_ahead
from klaam_pipeline.pseudo_labels.clips import Piece, PseudoLabeller
from klaam_pipeline.pseudo_labels.results import RecordingResult, ResultWriter

_PIECES_AHEAD = 64  # about a stretch's
_CHECKED_AT_ONCE = 32


class Worker:
    """One process's share of the work. Its threads decode audio and find speech while the teacher runs."""

    def __init__(
        self, labeller: PseudoLabeller[ResultWriter], track: str, on_done: Callable[[], None]
    ) -> None:
        self._labeller = labeller
        self._track = track
        self._on_done = on_done
        self._unfinished: set[ResultWriter] = set()
        self._unread: deque[ResultWriter] = deque()
        speech.load_detector()

    def label(self, recordings: Iterable[RecordingResult], *, wait: bool) -> None:
        """Write the result of each recording that is not locked, or with `wait` of each that lacks one."""
        labeller = self._labeller
        labelled = labeller.label_each(self._all_pieces(recordings, wait))
        try:
            while batch := list(islice(labelled, _CHECKED_AT_ONCE if labeller.checker else 1)):
                labeller.check([(piece, clips) for _, piece, clips in batch])
                for writer, _, clips in batch:
                    writer.add(clips)
                    self._finish_part(writer)
        except BaseException as error:
            for writer in self._unfinished:
                writer.abandon(error)
            raise

    def _all_pieces(
        self, recordings: Iterable[RecordingResult], wait: bool
    ) -> Iterator[tuple[ResultWriter, Piece]]:
        threads = self._labeller.teacher.model.reader_threads
        for pieces in read_ahead(self._claim_each(recordings, wait), threads, _PIECES_AHEAD):
            writer = self._unread.popleft()
            try:
                for piece in pieces:
                    writer.expect_piece()
                    yield writer, piece
            except AudioError as error:
                where = f" past {writer.seconds:.1f} s" if writer.seconds else ""
                writer.add_damage(f"cannot be decoded{where} ({error}); {error.advice or 'copy it again'}")
            self._finish_part(writer)

    def _claim_each(self, recordings: Iterable[RecordingResult], wait: bool) -> Iterator[Iterator[Piece]]:
        for recording in recordings:
            if writer := ResultWriter.claim(recording, wait=wait):
                self._unfinished.add(writer)
                self._unread.append(writer)
                yield self._find_pieces(writer)

    def _find_pieces(self, writer: ResultWriter) -> Iterator[Piece]:
        """Decode a recording and yield its speech. This runs in a thread of its own."""
        starts_in_speech = False
        for stretch in speech.find_speech(as_recording(writer.recording.file, None, self._track).read()):
            writer.seconds = (stretch.first_sample + len(stretch.samples)) / SAMPLE_RATE
            yield from self._labeller.find_pieces(stretch, starts_in_speech)
            starts_in_speech = stretch.ends_in_speech

    def _finish_part(self, writer: ResultWriter) -> None:
        if writer.finish_part():
            self._unfinished.remove(writer)
            self._on_done()
