"""WebDataset shards: tars in which a clip and its `.txt`, `.json` or `.cls` share a name."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath

from klaam_pipeline.audio.archives import TAR_SUFFIXES, ContainerError, list_tar
from klaam_pipeline.config.options import USUAL_LABEL_COLUMNS
from klaam_pipeline.corpora.audio_index import is_audio
from klaam_pipeline.corpora.parsing.columns import Record, holds_transcripts, match_columns, read_records
from klaam_pipeline.corpora.parsing.json_lines import parse_object
from klaam_pipeline.corpora.source import Source, in_one_config
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import decode
from klaam_pipeline.segment import AudioRef, Cell, Member, Origin, Reason, Rejection, Row, RowError

SUFFIXES = TAR_SUFFIXES
_TEXT_SUFFIXES = (".txt", ".text", ".lab")
_READ_SUFFIXES = (*_TEXT_SUFFIXES, ".json", ".cls")
# A key ends at the first dot, as in 000.speech.wav. But in talk_0.000_8.190.wav the dots are in the key.
_EXTENSION = re.compile(r"(?:\.[^\W\d][\w-]*)*\.[^./]*$")
_PEEKED_MEMBERS = 100

_Sample = list[tuple[Member, bytes]]


def find(source: Source) -> list[Path]:
    # Beside loose audio, a tar is the archive that it came from.
    if any(is_audio(file.name) for file in source.files):
        return []
    return source.with_suffix(*SUFFIXES)


def read(source: Source) -> Iterator[Row]:
    for file in in_one_config(source, find(source)):
        yield from read_records(source, file, _records(source, file), ready_cut=True)


def label_column(source: Source) -> str | None:
    """Return the field of classes, if the first samples have no text."""
    names: dict[str, None] = {}  # an ordered set
    with suppress(InputError):  # reading the shard reports it
        members = list(islice(list_tar(find(source)[0], _READ_SUFFIXES), _PEEKED_MEMBERS))
        for key, sample in _samples(members, source.options.audio_column).items():
            names |= dict.fromkeys(_sample_fields(key, sample, source))
    if "text" in match_columns(tuple(names), source.options):
        return None
    return next((name for name in USUAL_LABEL_COLUMNS if name in names), None)


def _records(source: Source, file: Path) -> Iterator[tuple[Origin, Record] | Rejection]:
    """Yield a record for each sample. Its number in the shard stands for its line."""
    shard_name = source.relative(file)
    members: _Sample = []
    try:
        members.extend(list_tar(file, _READ_SUFFIXES))
    except ContainerError as error:
        count = len(_samples(members, None))
        message = f"cannot be read past its first {count} samples ({error}); download it again"
        yield Origin(shard_name).reject("", Reason.CORRUPT_AUDIO, message)
    audio_column = source.options.audio_column
    for number, (key, sample) in enumerate(_samples(members, audio_column).items(), start=1):
        origin = Origin(shard_name, number)
        # Shards may each number their samples from zero.
        id = f"{shard_name.partition('.tar')[0]}/{key}"
        try:
            record = _sample_fields(key, sample, source)
            audio = AudioRef(file, _choose_audio(key, sample, audio_column))
        except InputError as error:
            yield origin.reject(id, getattr(error, "reason", Reason.MALFORMED), str(error))
        else:
            yield origin, {"id": id, "recording": id, **record, audio_column or "audio": audio}


def _samples(members: _Sample, audio_column: str | None) -> dict[str, _Sample]:
    """Group the members by key. Recordings that each have their own text are not one sample."""
    by_first_dot: dict[str, _Sample] = defaultdict(list)
    for member, content in members:
        by_first_dot[_EXTENSION.sub("", member.name)].append((member, content))
    samples: dict[str, _Sample] = {}
    for key, sample in by_first_dot.items():
        by_last_dot: dict[str, _Sample] = defaultdict(list)
        for member, content in sample:
            by_last_dot[str(PurePosixPath(member.name).with_suffix(""))].append((member, content))
        with_audio = [own for own in by_last_dot.values() if any(is_audio(member.name) for member, _ in own)]
        are_apart = len(by_last_dot) == 1 or (len(with_audio) > 1 and any(len(own) > 1 for own in with_audio))
        samples |= by_last_dot if are_apart and not (audio_column and len(with_audio) > 1) else {key: sample}
    return samples


def _choose_audio(key: str, sample: _Sample, column: str | None) -> Member:
    audio = {_extension(member, key): member for member, _ in sample if is_audio(member.name)}
    if column in audio:
        return audio[column]
    if not audio:
        raise RowError(f"{key} has no audio in the shard; add it", Reason.MISSING_AUDIO)
    if len({extension.rpartition(".")[0] for extension in audio}) > 1:
        raise RowError(f"{key} has several recordings ({', '.join(audio)}); name one with --audio_column")
    return next(iter(audio.values()))


def _sample_fields(key: str, sample: _Sample, source: Source) -> Record:
    """Return the fields of a sample's JSON, with its class and with the text of its text file."""
    record: dict[str, object] = {}
    texts = {}
    for member, content in sample:
        name = member.name.lower()
        if name.endswith(_READ_SUFFIXES):
            text = decode(content, Path(member.name), source.encoding)
            if name.endswith(".json"):
                record = {**parse_object(text), **record}
            elif name.endswith(".cls"):
                record[_extension(member, key)] = Cell(text.strip())
            else:
                texts[_extension(member, key)] = text
    if source.options.text_column in texts:
        return record | texts
    named = [text for name, text in texts.items() if "." not in name or holds_transcripts(name.split(".")[0])]
    if len(texts) > 1 and not named:
        raise RowError(f"{key} has several texts ({', '.join(texts)}); name one with --text_column")
    return record | {"text": (named or list(texts.values()))[-1]} if texts else record


def _extension(member: Member, key: str) -> str:
    return member.name[len(key) + 1 :]
