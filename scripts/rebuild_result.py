"""Run the open_vocabulary recipe from public sources: lay the corpora out, train, and score the test sets.

The corpora go into WORK_DIR/corpora, the model into WORK_DIR/run and its scores into WORK_DIR/run/scores.
Other flags go to `klaam-pipeline train`. The same command resumes after an interruption.
"""

import argparse
import csv
import gzip
import hashlib
import os
import shutil
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from urllib.request import urlopen

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.audio_index import is_audio
from klaam_pipeline.corpora.parsing import csv_rows
from klaam_pipeline.corpora.parsing.cue_files import read_subtitles
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import read_numbered_lines
from klaam_pipeline.segment import Rejection
from klaam_pipeline.storage.atomic import atomic_write

RUN_SCRIPT = Path(__file__).resolve().parents[1] / "recipes/open_vocabulary/run.sh"
SOURCES = {
    "commonlanguage": "https://zenodo.org/record/5036977/files/CommonLanguage.tar.gz?download=1",
    "ahmed": "https://github.com/AhmedMnsour/Arabic-Speech-Recognition-Dataset/archive/HEAD.zip",
    "abubakr": "https://github.com/AbubakrHassan/Arabic-Speech-Recognition-Dataset/archive/HEAD.zip",
}
MASC_TEST_VIDEOS = (
    "6SwI-NvANgw", "DNbFyjyvIe4", "Orh7n1do7Xk", "PQ2mC5YBDPE", "PX8xFrOKrkE", "Ti9fm_RDbdQ",
    "_rK5IugsyPU", "ahCjVPYGI7U", "ectnWOIFF9c", "in3TTFJDrY8", "oyziSGYgENQ", "wmyPpafV45o",
)  # fmt: skip
CAPTION_WORDS = 2_000_000
READER_SPLITS = {"train": "train", "test": "train", "val": "dev"}  # the readers' folders, and our splits
TIMEOUT_SECONDS = 60

Row = dict[str, str]


def main() -> None:
    arguments, train_flags = make_parser().parse_known_args()
    corpora = arguments.work_dir / "corpora"
    try:
        lay_out_corpora(arguments, corpora, downloads=arguments.work_dir / "downloads")
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    if not arguments.corpora_only:
        # This Python's klaam-pipeline and accelerate come first, though its environment is not activated.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        command = [RUN_SCRIPT, corpora, arguments.work_dir / "run", *train_flags]
        os.execve(RUN_SCRIPT, command, os.environ | {"PATH": path})


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("work_dir", type=Path, metavar="WORK_DIR", help="the folder for all that is made")
    parser.add_argument(
        "--masc", type=Path, required=True, metavar="DIR", help="MASC, with audios/, subtitles/ and subsets/"
    )
    for name, url in SOURCES.items():
        parser.add_argument(
            f"--{name}", default=url, metavar="SOURCE", help=f"a folder, an archive or a URL (default: {url})"
        )
    parser.add_argument("--corpora_only", action="store_true", help="stop before training")
    return parser


def lay_out_corpora(arguments: argparse.Namespace, corpora: Path, downloads: Path) -> None:
    """Make each part that is missing. MASC is first, so that a mistake in it costs no download."""
    make_once(corpora / "masc", partial(copy_masc_test_set, arguments.masc))
    make_once(corpora / "captions.txt.gz", partial(write_captions, arguments.masc))
    for reader in ("ahmed", "abubakr"):
        source = getattr(arguments, reader)
        make_once(corpora / "read" / reader, partial(copy_reader, source, downloads))
    make_once(corpora / "commonlanguage", partial(copy_commonlanguage, arguments.commonlanguage, downloads))


def make_once(target: Path, make: Callable[[Path], None]) -> None:
    """Have `make` write a draft, and rename it, so that a file or a folder that exists is whole."""
    if target.exists():
        say(f"{target}: is there already; delete it to make it again")
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".draft-", dir=target.parent) as scratch:
        draft = Path(scratch, target.name)
        make(draft)
        draft.rename(target)


def copy_masc_test_set(masc: Path, target: Path) -> None:
    rows = {row["video_id"]: row for _, row in read_masc_videos(masc)}
    recordings = {file.stem: file for file in masc.glob("audios/*") if is_audio(file.name)}
    for video in MASC_TEST_VIDEOS:
        subtitles = masc / "subtitles" / f"{video}.ar.vtt"
        if not (video in rows and rows[video]["channel_id"] and video in recordings and subtitles.is_file()):
            raise InputError(
                f"{masc}: lacks the audio, the subtitles or the channel_id of the test video {video}; check "
                "that the download is complete"
            )
        copy(recordings[video], target / "audios" / recordings[video].name)
        copy(subtitles, target / "subtitles" / subtitles.name)
    # MASC lists these videos under train. No model here is trained on them.
    write_table(target / "subsets/clean_train.csv", [rows[video] for video in MASC_TEST_VIDEOS])
    say(f"masc: {len(MASC_TEST_VIDEOS)} recordings to test on")


def write_captions(masc: Path, target: Path) -> None:
    """Write about two million words of captions, a cue on each line."""
    lines: list[str] = []
    word_count = 0
    without_captions = 0
    for video in videos_of_other_channels(masc):
        try:
            cues = read_subtitles(masc / "subtitles" / f"{video}.ar.vtt", encoding=None)
        except InputError:
            without_captions += 1
            continue
        lines += [cue.text for cue in cues if cue.text]
        word_count += sum(len(cue.text.split()) for cue in cues)
        if word_count >= CAPTION_WORDS:
            break
    if not lines:
        raise InputError(f"{masc}: has captions only of the test channels; download all of subtitles/")
    target.write_bytes(gzip.compress("".join(f"{line}\n" for line in lines).encode(), mtime=0))
    say(f"captions: {word_count:,} words; videos whose subtitles are missing or broken: {without_captions:,}")


def videos_of_other_channels(masc: Path) -> list[str]:
    """Return MASC's training videos that are known to be of no test channel, in a fixed random order."""
    listed = read_masc_videos(masc)
    barred_channels = {row["channel_id"] for _, row in listed if row["video_id"] in MASC_TEST_VIDEOS}
    barred_channels.add("")  # an unknown channel may be one of them
    barred = {
        row["video_id"]
        for table, row in listed
        if row["channel_id"] in barred_channels or "train" not in table.name
    }
    videos = {row["video_id"] for _, row in listed} - barred
    return sorted(videos, key=lambda video: hashlib.sha256(video.encode()).digest())


def read_masc_videos(masc: Path) -> list[tuple[Path, Row]]:
    """Return each row of the tables that describe videos, with its table. Other tables list segments."""
    tables = sorted(masc.glob("subsets/*.csv"))
    listed = [(table, row) for table in tables for row in read_table(table, ["video_id", "channel_id"])]
    if not listed:
        raise InputError(
            f"{masc}: has no subsets/*.csv with video_id and channel_id; give the folder of MASC that holds "
            "audios/, subtitles/ and subsets/"
        )
    return listed


def copy_reader(source: str, downloads: Path, target: Path) -> None:
    """Lay out one reader's repository, whose raw_text_file.txt has a line `<clip>:<text>` for each clip."""
    reader = target.name
    with open_source(source, downloads / reader) as folder:
        texts = {}
        for _, line in read_numbered_lines(find_one(folder, "data/raw_text_file.txt", source)):
            clip, _, text = line.partition(":")
            texts[PurePosixPath(clip.strip()).name.removesuffix(".wav")] = text.strip()
        # A clip that is in several folders counts once, and val is the last to claim it.
        clips = {
            file.stem: (split, file)
            for name, split in READER_SPLITS.items()
            for file in folder.glob(f"**/{name}/*.wav")
        }
        for split in ("train", "dev"):
            rows = []
            for name, (clip_split, file) in sorted(clips.items()):
                if clip_split == split and name in texts:
                    copy(file, target / "audio" / file.name)
                    rows.append({"path": f"audio/{file.name}", "speaker": reader, "sentence": texts[name]})
            if not rows:
                raise InputError(
                    f"{source}: has no transcribed clips for {split}; give the repository, with its WAV "
                    "files in train/, val/ and test/"
                )
            write_table(target / f"{split}.tsv", rows)
            say(f"{reader}: {len(rows):,} clips in {split}")
    say(
        f"{reader}: clips without text: {len(clips.keys() - texts.keys()):,}; lines without a clip in "
        f"train/, val/ or test/: {len(texts.keys() - clips.keys()):,}"
    )


def copy_commonlanguage(source: str, downloads: Path, target: Path) -> None:
    """Lay out the train and dev splits of CommonLanguage's Arabic."""
    with open_source(source, downloads / "commonlanguage", only_below="Arabic") as folder:
        is_arabic = (folder / "train.csv").is_file()
        arabic = folder if is_arabic else find_one(folder, "Arabic/train.csv", source).parent
        for split in ("train", "dev"):
            rows = []
            for row in read_table(arabic / f"{split}.csv", ["client_id", "path", "sentence"]):
                file = arabic / split / row["client_id"] / row["path"]
                if not file.is_file():
                    missing = f"{split}/{row['client_id']}/{row['path']}"
                    raise InputError(f"{source}: lacks {missing}; check that the download is complete")
                copy(file, target / "audio" / file.name)
                cells = {name: row.get(name, "") for name in ("client_id", "sentence", "age", "gender")}
                rows.append({"path": f"audio/{file.name}", **cells})
            if not rows:
                raise InputError(
                    f"{source}: its {split}.csv has no rows with client_id, path and sentence; give "
                    "CommonLanguage as it was published"
                )
            write_table(target / f"{split}.tsv", rows)
            say(f"commonlanguage: {len(rows):,} clips in {split}")


@contextmanager
def open_source(source: str, download: Path, only_below: str | None = None) -> Iterator[Path]:
    """Yield a folder with a source's files. A URL is fetched into `download`, and an archive unpacked."""
    path = Path(source).expanduser()
    if source.startswith(("https://", "http://")):
        path = download
        if not path.exists():
            fetch(source, path)
    if path.is_dir():
        yield path
        return
    if not path.is_file():
        raise InputError(f"{source}: no such file or folder; give a folder, an archive or a URL")
    download.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".unpacked-", dir=download.parent) as folder:
        unpack(path, Path(folder), only_below)
        yield Path(folder)


def fetch(url: str, file: Path) -> None:
    say(f"Downloading {url}")
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with urlopen(url, timeout=TIMEOUT_SECONDS) as response, atomic_write(file) as draft:
            with draft.open("wb") as output:
                shutil.copyfileobj(response, output)
            if response.length:  # the bytes that were promised and did not come
                raise ConnectionError("the download was cut short")
    except (OSError, HTTPException) as error:
        raise InputError(
            f"{url}: {error}; try again, or download it yourself and give it as --{file.name}"
        ) from None


def unpack(archive: Path, folder: Path, only_below: str | None) -> None:
    """Unpack a zip or a tar archive, or only the files in its folders named `only_below`."""

    def is_wanted(name: str) -> bool:
        return only_below is None or only_below in PurePosixPath(name).parts

    say(f"Unpacking {archive}")
    try:
        if tarfile.is_tarfile(archive):
            with tarfile.open(archive) as tar:
                members = (member for member in tar if member.isfile() and is_wanted(member.name))
                tar.extractall(folder, members, filter="data")
        else:
            with zipfile.ZipFile(archive) as zipped:
                zipped.extractall(folder, [name for name in zipped.namelist() if is_wanted(name)])
    except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        raise InputError(
            f"{archive}: is not a sound zip or tar archive ({error}); delete it, and download it again"
        ) from None


def find_one(folder: Path, ending: str, source: str) -> Path:
    """Return the one file below `folder` whose path has this ending."""
    files = list(folder.glob(f"**/{ending}"))
    if len(files) != 1:
        raise InputError(
            f"{source}: has {len(files)} files named {ending}; give one whole copy of the corpus"
        )
    return files[0]


def read_table(file: Path, columns: Sequence[str]) -> Iterator[Row]:
    """Yield the rows of a table, or none if it lacks one of `columns`."""
    source = Source(file, CorpusOptions(), needs_audio=False)
    layout = csv_rows.find_header(source, file, set(columns).issubset)
    for item in csv_rows.records(source, file, layout) if layout else ():
        if isinstance(item, Rejection):
            say(f"{file.name}: a row is left out, since it {item.message}")
        else:
            yield dict(item[1])


def write_table(file: Path, rows: Sequence[Row]) -> None:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", encoding="utf-8", newline="") as output:
        delimiter = "\t" if file.suffix == ".tsv" else ","
        # Common Voice's reader takes quotation marks for text, unless the header is quoted too.
        writer = csv.DictWriter(output, columns, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writeheader()
        writer.writerows(rows)


def copy(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, target)


def say(message: str) -> None:
    print(message, file=sys.stderr)


if __name__ == "__main__":
    main()
