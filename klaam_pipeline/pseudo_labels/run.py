"""`label` from top to bottom: share the recordings out, label them, and write the corpus."""

import json
import logging
import os
import shutil
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from klaam_pipeline import terminal
from klaam_pipeline.audio import SAMPLE_RATE, AudioError
from klaam_pipeline.audio.inputs import as_recording
from klaam_pipeline.config.data_settings import CorpusEntry, DataSettings, default_name
from klaam_pipeline.config.load import absolute_if_local
from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.data.load import load_for_scoring
from klaam_pipeline.errors import InputError
from klaam_pipeline.inference import speech
from klaam_pipeline.inference.decoder import AnyDecoder, load_decoder
from klaam_pipeline.inference.model_files import identify_hotwords, identify_model, language_model_files
from klaam_pipeline.inference.read_ahead import read_ahead
from klaam_pipeline.prepare.prepared_folder import is_prepared
from klaam_pipeline.prepare.pseudo_label_folder import CORPUS_NAME, PseudoLabelManifest, is_pseudo_labelled
from klaam_pipeline.prepare.schema import TEACHER_COLUMN
from klaam_pipeline.prepare.slicing import Bounds
from klaam_pipeline.pseudo_labels import confidence, untranscribed
from klaam_pipeline.pseudo_labels.clips import Piece, PseudoLabeller
from klaam_pipeline.pseudo_labels.results import RESULTS_FOLDER, RecordingResult, ResultWriter
from klaam_pipeline.report.page import write_report
from klaam_pipeline.run_layout import LM_WEIGHTS_NAME, REJECTED_NAME, REPORT_NAME, is_export, is_run
from klaam_pipeline.storage import locks, outputs
from klaam_pipeline.storage.fingerprints import digest_value, short_digest
from klaam_pipeline.storage.records import DAMAGE_ERRORS

logger = logging.getLogger(__name__)

_DECIDING_OPTIONS = (
    "lm_weight",
    "word_bonus",
    "unknown_penalty",
    "beam_size",
    "window_seconds",
    "target_lang",
)
_LOCK_NAME = ".lock"
_ADDED_COLUMNS = ("id", "audio", "recording", TEACHER_COLUMN)  # to a result's clips, in the corpus
_PIECES_AHEAD = 64  # about a stretch's
_CHECKED_AT_ONCE = 32


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    """How recordings are pseudo-labelled."""

    model: str
    decoding: DecodingOptions
    bounds: Bounds
    check_model: str | None = None
    track: str = ""
    channel: int | None = None
    dev: str | None = None
    exclude: Sequence[str] = ()
    cache_dir: str | None = None
    overwrite: bool = False


def label(paths: Sequence[Path], folder: Path, options: LabelOptions) -> PseudoLabelManifest | None:
    """Label what no other run has. Only the first rank writes the corpus, and returns its manifest."""
    names = untranscribed.find_recordings(paths)
    notes = _remove_held_out(names, [*options.exclude, *filter(None, [options.dev])], options)
    dev = None
    if options.dev and _is_first_rank():
        dev = load_for_scoring(
            CorpusEntry(options.dev, default_name(options.dev)), DataSettings(cache_dir=options.cache_dir)
        )
    manifest = PseudoLabelManifest(
        settings=_settings(options), teacher=_shareable_name(options.model), notes=notes
    )
    _claim_folder(folder, manifest, overwrite=options.overwrite)
    # A change of model_files empties the folder, so the results need not be named after it.
    named_by = {key: value for key, value in manifest.settings.items() if key != "model_files"}
    settings_key = json.dumps(named_by, sort_keys=True)
    recordings = [RecordingResult.of(file, name, folder, settings_key) for file, name in names.items()]
    if _is_first_rank():
        for recording in recordings:
            recording.drop_stale_result()

    labeller = cache(partial(_load_labeller, options))  # not at all, if nothing is missing
    with terminal.progress_bar() as progress:
        missing = [recording for recording in recordings if not recording.result.exists()]
        task = progress.add_task(
            "Labelling recordings", total=len(recordings), completed=len(recordings) - len(missing)
        )
        advance = partial(progress.advance, task)
        if missing:
            Worker(labeller(), options, advance).label(missing, wait=False)
        if not _is_first_rank():
            return None
        for recording in missing:  # one at a time, so that no lock is held while another is waited for
            if not recording.result.exists():
                Worker(labeller(), options, advance).label([recording], wait=True)
        progress.update(task, completed=len(recordings))

    if dev:
        dev_clips = confidence.measure_dev_clips(labeller().teacher, dev)
        manifest = replace(
            manifest, dev_clips=dev_clips, suggested_threshold=confidence.suggest_threshold(dev_clips)
        )
    with locks.holding(folder / _LOCK_NAME):
        manifest = _write_corpus(folder, recordings, manifest)
        manifest.write(folder)
        write_report(folder)
    return manifest


def describe(folder: Path, manifest: PseudoLabelManifest) -> str:
    """Return the summary that `label` prints."""
    lines = [
        f"{folder / CORPUS_NAME}: {manifest.clips:,} clips, model-labelled by {manifest.teacher}",
        f"They hold {terminal.duration(manifest.seconds)} of the "
        f"{terminal.duration(manifest.recorded_seconds)} in {manifest.recordings:,} recording(s)",
        *manifest.notes,
    ]
    if manifest.rejected:
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in manifest.rejected.items())
        lines.append(f"Rejected, and listed in {folder / REJECTED_NAME}: {reasons}")
    if manifest.suggested_threshold is not None:
        lines.append(f"The dev set suggests where: {{confidence: {{min: {manifest.suggested_threshold:g}}}}}")
    return terminal.printable("\n".join([*lines, f"The report is {folder / REPORT_NAME}"]))


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _remove_held_out(names: dict[Path, str], corpora: Sequence[str], options: LabelOptions) -> list[str]:
    """Remove the recordings that the corpora evaluate on from `names`, and return a note for each corpus."""
    notes = []
    for location in dict.fromkeys(corpora):
        if held_out := untranscribed.find_held_out(list(names), location, options.cache_dir, options.track):
            notes.append(
                f"Recordings left out, since {default_name(location)} evaluates on them: {len(held_out):,}, "
                f"such as {held_out[0].name}"
            )
            for file in held_out:
                del names[file]
    if not names:
        raise InputError(f"no recording is left to label. {notes[-1]}")
    return notes


def _load_labeller(options: LabelOptions) -> PseudoLabeller[ResultWriter]:
    decoding = options.decoding
    teacher = _load_for_this_rank(options.model, decoding)
    checker = None
    if options.check_model:
        plain = DecodingOptions(
            lm=False, device=decoding.device, dtype=decoding.dtype, batch_seconds=decoding.batch_seconds
        )
        checker = _load_for_this_rank(options.check_model, plain)
    return PseudoLabeller(teacher, checker, options.bounds)


def _load_for_this_rank(model: str, decoding: DecodingOptions) -> AnyDecoder:
    """Load a model. Under a launcher, each rank takes a GPU of its own."""
    if decoding.device is None and "LOCAL_RANK" in os.environ and not is_export(model):
        import torch

        if torch.cuda.is_available():
            gpu = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
            decoding = replace(decoding, device=f"cuda:{gpu}")
    return load_decoder(model, decoding)


def _settings(options: LabelOptions) -> dict[str, Any]:
    """Return all that decides a recording's clips. The device and the precision may change between runs."""
    decoding = options.decoding
    lm_files = language_model_files(options.model, decoding)
    return {
        "model_files": [identify_model(name) for name in (options.model, options.check_model) if name],
        "model": _locate_model(options.model, with_lm=bool(lm_files)),
        "check_model": options.check_model and _locate_model(options.check_model, with_lm=False),
        "lm": short_digest(lm_files[0]) if lm_files else None,
        "audio_track": options.track,
        **({"channel": options.channel} if options.channel else {}),
        **({"hotwords": identify_hotwords(decoding)} if decoding.hotwords else {}),
        **asdict(options.bounds),
        **{name: getattr(decoding, name) for name in _DECIDING_OPTIONS},
    }


def _locate_model(name: str, *, with_lm: bool) -> str:
    """Return a Hub id, or a folder's path with the date of its weights."""
    location = absolute_if_local(name)
    files = [*Path(location).glob("*.safetensors"), *Path(location).glob("*.bin")]
    weights = [file for file in files if file.name != "training_args.bin"]
    tuned = Path(location, LM_WEIGHTS_NAME)
    identity = f"{location} of {max(file.stat().st_mtime_ns for file in weights)}" if weights else location
    return f"{identity}, tuned as {short_digest(tuned)[:12]}" if with_lm and tuned.is_file() else identity


def _shareable_name(model: str) -> str:
    """Return a Hub id, or a folder's last name. The clips may be pushed, and must not show a local path."""
    folder = Path(model).expanduser()
    return folder.resolve().name if folder.exists() else model


def _claim_folder(folder: Path, manifest: PseudoLabelManifest, *, overwrite: bool) -> None:
    """Mark a folder as ours, and refuse one in which labelling would lose someone's work."""
    if folder.is_file() or is_run(folder) or is_prepared(folder):
        raise InputError(f"{folder}: is a file, a run or a dataset; give the labels a folder of their own")
    folder.mkdir(parents=True, exist_ok=True)
    with locks.holding(folder / _LOCK_NAME):
        written = [folder / name for name in (CORPUS_NAME, REJECTED_NAME, REPORT_NAME)]
        is_unrecorded = is_pseudo_labelled(folder) and outputs.Ledgers().is_foreign(folder / CORPUS_NAME)
        checked = written[1:] if is_unrecorded and _holds_only_results(folder) else written
        outputs.require_replaceable(checked, overwrite=overwrite)
        if is_pseudo_labelled(folder):
            earlier = {"model_files": manifest.settings["model_files"]} | PseudoLabelManifest.read(
                folder
            ).settings
            keys = dict.fromkeys([*manifest.settings, "channel", "hotwords"])
            changed = [key for key in keys if earlier.get(key) != manifest.settings.get(key)]
            if not changed:
                return
            if not overwrite:
                names = dict.fromkeys(key.removesuffix("_files") for key in changed)
                raise InputError(
                    f"{folder}: holds labels made with another {' and '.join(names)}; give another "
                    "output_dir, or replace them with --overwrite"
                )
            shutil.rmtree(folder / RESULTS_FOLDER, ignore_errors=True)
        for file in written:
            file.unlink(missing_ok=True)
        manifest.write(folder)


def _holds_only_results(folder: Path) -> bool:
    """Tell whether a corpus that no ledger knows has just the clips that its teacher wrote."""
    stored = set()
    try:
        for result in folder.glob(f"{RESULTS_FOLDER}/*/*.jsonl"):
            lines = map(json.loads, result.read_bytes().splitlines())
            stored |= {digest_value(line["clip"]) for line in lines if "clip" in line}
        rows = list(map(json.loads, (folder / CORPUS_NAME).read_bytes().splitlines()))
        clips = [{key: row[key] for key in row if key not in _ADDED_COLUMNS} for row in rows]
    except DAMAGE_ERRORS:
        return False
    return len(clips) == PseudoLabelManifest.read(folder).clips and stored.issuperset(
        map(digest_value, clips)
    )


def _write_corpus(
    folder: Path, recordings: Sequence[RecordingResult], manifest: PseudoLabelManifest
) -> PseudoLabelManifest:
    """Join the recordings' results, a line at a time, and return the manifest with their totals."""
    totals: Counter[str] = Counter()
    reasons: Counter[str] = Counter()
    with (
        outputs.writing(folder / CORPUS_NAME) as corpus_draft,
        outputs.writing(folder / REJECTED_NAME) as rejected_draft,
        corpus_draft.open("w", encoding="utf-8", errors="backslashreplace") as corpus,
        rejected_draft.open("w", encoding="utf-8", errors="backslashreplace") as rejected,
    ):
        for recording in recordings:
            for line in recording.read_result():
                if clip := line.get("clip"):
                    row = recording.clip_row(clip) | {TEACHER_COLUMN: manifest.teacher}
                    print(json.dumps(row, ensure_ascii=False), file=corpus)
                    totals.update(clips=1, seconds=clip["end"] - clip["start"])
                elif rejection := line.get("rejected"):
                    print(json.dumps(recording.rejected_row(rejection), ensure_ascii=False), file=rejected)
                    reasons[rejection["reason"]] += 1
                else:
                    totals.update(recorded_seconds=line.get("seconds", 0))
    notes = list(manifest.notes)
    if unnamed := sum(1 for _ in folder.glob(f"{RESULTS_FOLDER}/*/*.jsonl")) - len(recordings):
        notes.append(
            f"Earlier results that are not used, as their file has changed or was not given: {unnamed:,}"
        )
    return replace(
        manifest,
        recordings=len(recordings),
        recorded_seconds=totals["recorded_seconds"],
        clips=totals["clips"],
        seconds=totals["seconds"],
        rejected=dict(reasons.most_common()),
        notes=notes,
    )


class Worker:
    """One process's share of the work. Its threads decode audio and find speech while the teacher runs."""

    def __init__(
        self, labeller: PseudoLabeller[ResultWriter], options: LabelOptions, on_done: Callable[[], None]
    ) -> None:
        self._labeller = labeller
        self._options = options
        self._on_done = on_done
        self._unfinished: set[ResultWriter] = set()
        self._unread: deque[ResultWriter] = deque()

    def label(self, recordings: Iterable[RecordingResult], *, wait: bool) -> None:
        """Write the result of each recording that is not locked, or with `wait` of each that lacks one."""
        labeller = self._labeller
        labelled = labeller.label_each(self._all_pieces(recordings, wait))
        try:
            while batch := list(islice(labelled, _CHECKED_AT_ONCE if labeller.checker else 1)):
                labeller.check([(piece, clips) for _, piece, clips in batch])
                for writer, piece, clips in batch:
                    writer.add(clips, piece.channel)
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
        recording = as_recording(writer.recording.file, None, self._options.track)
        failure = None
        for channel in recording.choose_channels(self._options.channel):
            starts_in_speech = False
            try:
                for stretch in speech.find_speech(recording.read(channel)):
                    writer.seconds = (stretch.first_sample + len(stretch.samples)) / SAMPLE_RATE
                    for piece in self._labeller.find_pieces(stretch, starts_in_speech):
                        yield replace(piece, channel=channel)
                    starts_in_speech = stretch.ends_in_speech
            except AudioError as error:  # the other side has speech before the damage too
                failure = error
        if failure:
            raise failure

    def _finish_part(self, writer: ResultWriter) -> None:
        if writer.finish_part():
            self._unfinished.remove(writer)
            self._on_done()
