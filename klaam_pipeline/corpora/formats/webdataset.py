"""WebDataset shards: tars in which a clip and its `.txt` or `.json` share a name."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from klaam_pipeline.audio.archives import TAR_SUFFIXES, ContainerError, list_tar
from klaam_pipeline.corpora.audio_index import is_audio
from klaam_pipeline.corpora.parsing.columns import Record, read_records
from klaam_pipeline.corpora.parsing.json_lines import parse_object
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import decode
from klaam_pipeline.segment import AudioRef, Member, Origin, Reason, Rejection, Row

SUFFIXES = TAR_SUFFIXES
_TEXT_SUFFIXES = (".txt", ".text", ".lab", ".json")


def find(source: Source) -> list[Path]:
    # Beside loose audio, a tar is the archive that it came from.
    if any(is_audio(file.name) for file in source.files):
        return []
    return source.with_suffix(*SUFFIXES)


def read(source: Source) -> Iterator[Row]:
    for file in find(source):
        yield from read_records(source, file, _records(source, file), ready_cut=True)


def _records(source: Source, file: Path) -> Iterator[tuple[Origin, Record] | Rejection]:
    """Yield a record for each sample. Its number in the shard stands for its line."""
    shard_name = source.relative(file)
    samples: dict[str, list[tuple[Member, bytes]]] = defaultdict(list)
    try:
        for member, content in list_tar(file, _TEXT_SUFFIXES):
            key = str(PurePosixPath(member.name).with_suffix(""))
            samples[key].append((member, content))
    except ContainerError as error:
        message = f"cannot be read past its first {len(samples)} samples ({error}); download it again"
        yield Origin(shard_name).reject("", Reason.CORRUPT_AUDIO, message)
    for number, (key, members) in enumerate(samples.items(), start=1):
        origin = Origin(shard_name, number)
        audio = next((AudioRef(file, member) for member, _ in members if is_audio(member.name)), None)
        # Shards may each number their samples from zero.
        id = f"{shard_name.partition('.tar')[0]}/{key}"
        try:
            record = _sample_fields(members, source.encoding)
        except InputError as error:
            yield origin.reject(id, Reason.MALFORMED, str(error))
            continue
        if audio is None:
            yield origin.reject(id, Reason.MISSING_AUDIO, f"{key} has no audio in the shard; add it")
        else:
            audio_column = source.options.audio_column or "audio"
            yield origin, {"id": id, "recording": id, **record, audio_column: audio}


def _sample_fields(members: list[tuple[Member, bytes]], encoding: str | None) -> Record:
    """Return the fields of a sample's JSON, with the text of its text file where it has one."""
    record: Record = {}
    for member, content in members:
        name = member.name.lower()
        if name.endswith(_TEXT_SUFFIXES):
            text = decode(content, Path(member.name), encoding)
            record = {**parse_object(text), **record} if name.endswith(".json") else {**record, "text": text}
    return record
