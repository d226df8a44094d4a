"""Where transcripts go: to standard output, or to a file for each recording."""

import io
import logging
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from klaam_pipeline import audio, terminal
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import write_text
from klaam_pipeline.inference.transcript import Transcript
from klaam_pipeline.inference.writers import render

logger = logging.getLogger(__name__)


class Outputs:
    """Every name is settled before the model loads, so that nothing is refused after hours of work."""

    def __init__(
        self, paths: Sequence[Path], format: str, folder: Path | None, keep: Path | None = None
    ) -> None:
        self._format = format
        names = {
            file: file.relative_to(path) if path.is_dir() else Path(file.name)
            for path in paths
            for file in audio.files_in(path)
        }
        self.files = list(names)
        if folder is None and format in ("srt", "vtt") and len(names) > 1:
            raise InputError(
                f"subtitles for {len(names):,} recordings cannot share one output; give --output_dir"
            )
        # a.wav beside a.mp3 keeps its suffix.
        stems = Counter(name.with_suffix("") for name in names.values())
        self._targets = {
            file: folder / f"{name if stems[name.with_suffix('')] > 1 else name.with_suffix('')}.{format}"
            for file, name in names.items()
            if folder
        }
        taken: dict[Path, Path] = {}
        for file, target in self._targets.items():
            if taken.setdefault(target, file) != file:
                raise InputError(f"{file}: has the name of {taken[target]}; give a folder that holds both")
            if target.exists() and (
                target.parent.samefile(file.parent) or (keep and keep.exists() and target.samefile(keep))
            ):
                raise InputError(
                    f"{target}: may be the recording's own transcript; give another --output_dir"
                )

    def write_all(self, results: Iterable[tuple[Path, Transcript | InputError]]) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        failed = 0
        for file, result in results:
            if isinstance(result, InputError):
                if len(self.files) == 1:
                    raise result
                logger.warning("%s", result)
                failed += 1
            else:
                self._write(file, render(result, self._format, file))
        if failed:
            raise InputError(
                f"{failed:,} of {len(self.files):,} recordings could not be read; they are named above"
            )

    def _write(self, file: Path, content: str) -> None:
        if target := self._targets.get(file):
            target.parent.mkdir(parents=True, exist_ok=True)
            write_text(target, content)
            logger.info("%s", target)
        else:
            named = f"{file}\t" * (self._format == "txt" and len(self.files) > 1)
            print(terminal.printable(named + content), end="", flush=True)
