"""Where transcripts go: to standard output, or to a file for each recording."""

import io
import logging
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

from klaam_pipeline import audio, terminal
from klaam_pipeline.config.options import CueLimits
from klaam_pipeline.errors import InputError
from klaam_pipeline.inference.transcript import Transcript
from klaam_pipeline.inference.writers import render
from klaam_pipeline.storage import outputs
from klaam_pipeline.storage.fingerprints import digest_value, file_state

logger = logging.getLogger(__name__)

_SUBTITLES = ("srt", "vtt")

Output = tuple[Path, str]  # a recording and a format


class Outputs:
    """The recordings to process, and where each transcript goes.

    All names are checked before the model loads, so that nothing is refused after hours of work.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        formats: Sequence[str],
        folder: Path | None,
        keep: Path | None,
        ctm_channel: str | None,
        *,
        overwrite: bool,
        limits: CueLimits | None = None,
    ) -> None:
        if ctm_channel is not None and "ctm" not in formats:
            raise InputError("--ctm_channel is a field of CTM; give --format ctm too")
        self._formats = list(dict.fromkeys(formats))
        self._ctm_channel = ctm_channel
        self._limits = limits or CueLimits()
        relative_names = _find_recordings(paths)
        self.files = list(relative_names)
        if folder is None and len(self._formats) > 1:
            raise InputError(f"{' and '.join(self._formats)} cannot share one output; give --output_dir")
        if folder is None and formats[0] in _SUBTITLES and len(self.files) > 1:
            raise InputError(
                f"subtitles for {len(self.files):,} recordings cannot share one output; give --output_dir"
            )
        self._targets: dict[Output, Path] = {}
        for format in self._formats:
            targets = _name_targets(relative_names, folder, format) if folder else {}
            _require_safe_targets(targets, keep)
            self._targets |= {(file, format): target for file, target in targets.items()}
        self._overwrite = overwrite
        self._ledgers = outputs.Ledgers()
        self._sources: dict[Output, str] = {}  # what each transcript is made from
        self._skipped: set[Output] = set()

    def require_replaceable(self) -> None:
        outputs.require_replaceable(self._targets.values(), overwrite=self._overwrite)

    def skip_finished(self, settings: object) -> None:
        """Leave out the transcripts that are someone's, or were made with these `settings`."""
        finished = set()
        for output, target in self._targets.items():
            file, format = output
            layout = asdict(self._limits) if format in _SUBTITLES else None
            ctm_channel = self._ctm_channel if format == "ctm" else None
            made_from = [str(file.absolute()), file_state(file), settings, layout, ctm_channel or "1"]
            self._sources[output] = digest_value(made_from)[:16]
            if self._sources[output] in self._ledgers.sources_of(target):
                finished.add(output)
            elif not self._may_write(target):
                self._skipped.add(output)
        if up_to_date := sum(not self._formats_left(file, finished) for file in self.files):
            logger.info(
                "Recordings that are skipped, as their transcripts are up to date: %s", f"{up_to_date:,}"
            )
        self._skipped |= finished
        self.files = [file for file in self.files if self._formats_left(file, self._skipped)]

    def _formats_left(self, file: Path, done: set[Output]) -> list[str]:
        return [format for format in self._formats if (file, format) not in done]

    def _may_write(self, target: Path) -> bool:
        if self._overwrite or not self._ledgers.is_foreign(target):
            return True
        message = (
            "%s: is kept, since klaam-pipeline did not write it or it was edited; --overwrite replaces it"
        )
        logger.warning(message, terminal.one_line(str(target)))
        return False

    def write_all(self, results: Iterable[tuple[Path, Transcript | InputError]]) -> None:
        """Write each transcript as it comes. Unreadable recordings are named, and raise at the end."""
        failed = 0
        for file, result in results:
            if isinstance(result, InputError):
                if len(self.files) == 1:
                    raise result
                logger.warning("%s", result)
                failed += 1
            else:
                for format in self._formats_left(file, self._skipped):
                    self.write(file, format, render(result, format, file, self._ctm_channel, self._limits))
        if failed:
            raise InputError(
                f"{failed:,} of {len(self.files):,} recordings could not be read; they are named above"
            )

    def write(self, file: Path, format: str, content: str) -> None:
        if target := self._targets.get((file, format)):
            if self._may_write(target):  # an editor may have been at work since the start
                target.parent.mkdir(parents=True, exist_ok=True)
                outputs.write_text(target, content, self._sources.get((file, format), ""))
                logger.info("%s", terminal.one_line(str(target)))
        else:
            if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
                sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
            if format == "txt" and len(self.files) > 1:
                content = f"{terminal.one_line(str(file))}\t{content}"
            print(terminal.printable(content), end="", flush=True)


def _find_recordings(paths: Sequence[Path]) -> dict[Path, Path]:
    """Return each audio file, with its name relative to the folder that it was found in."""
    return {
        file: file.relative_to(path) if path.is_dir() else Path(file.name)
        for path in paths
        for file in audio.files_in(path)
    }


def _name_targets(relative_names: dict[Path, Path], folder: Path, format: str) -> dict[Path, Path]:
    """Return each recording's output file. a.wav beside a.mp3 keeps its suffix, as in a.wav.srt."""
    stem_counts = Counter(name.with_suffix("") for name in relative_names.values())
    targets = {}
    for file, name in relative_names.items():
        stem = name.with_suffix("")
        targets[file] = folder / f"{name if stem_counts[stem] > 1 else stem}.{format}"
    return targets


def _require_safe_targets(targets: dict[Path, Path], keep: Path | None) -> None:
    """Refuse outputs that would replace each other, or `keep`."""
    recording_of: dict[Path, Path] = {}
    for file, target in targets.items():
        if target in recording_of:
            raise InputError(f"{file}: has the name of {recording_of[target]}; give a folder that holds both")
        recording_of[target] = file
        if keep is not None and keep.exists() and target.exists() and target.samefile(keep):
            raise InputError(f"{target}: is the recording's own transcript; give another --output_dir")
