"""`cache`: list and remove cached folders. One that is in use always stays."""

import logging
from dataclasses import asdict, dataclass

from klaam_pipeline.cli.flags import Command, CommandOptions, as_json, flag
from klaam_pipeline.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Options(CommandOptions):
    cache_dir: str | None = flag(None, "the cache; by default under HF_HOME")
    json: bool = flag(False, "print JSON instead of a table")
    remove: list[str] | None = flag(None, "remove the folders of these names, unless they are in use")
    unused_days: float | None = flag(None, "remove the folders that have not been used for so many days")
    remove_all: bool = flag(False, "remove every folder that is not in use")


def run(options: Options) -> None:
    from klaam_pipeline.storage import cache_cleanup
    from klaam_pipeline.storage.cache import cache_folder

    root = cache_folder(options.cache_dir)
    unused_days = 0.0 if options.remove_all else options.unused_days
    chosen = cache_cleanup.choose(root, options.remove or (), unused_days)
    kept = []
    for folder in chosen:
        if cache_cleanup.remove(root, folder.name):
            logger.info("Removed %s", folder.name)
        else:
            kept.append(folder.name)
    folders = cache_cleanup.list_folders(root)
    print(
        as_json([asdict(folder) for folder in folders])
        if options.json
        else cache_cleanup.describe(root, folders)
    )
    if kept and options.remove:
        raise InputError(
            f"{', '.join(kept)}: is in use, and was not removed; finish or delete the run that uses it"
        )


COMMAND = Command(
    run=run,
    options=Options,
    usage="[options]",
    examples=["--json", "--remove mgb3-0123456789abcdef", "--unused_days 30"],
)
