"""`plan`: show what a run would train on."""

from dataclasses import asdict, dataclass

from klaam_pipeline import api
from klaam_pipeline.cli.flags import Command, CommandOptions, as_json, flag
from klaam_pipeline.config.load import load_recipe


@dataclass(frozen=True, kw_only=True)
class Options(CommandOptions):
    recipe: str | None = flag(
        None, "a YAML or JSON file of settings, or the name of a corpus recipe, such as mgb3"
    )
    world_size: int = flag(1, "the number of GPUs to plan for")
    json: bool = flag(False, "print JSON, with shares as fractions")


def run(options: Options, flags: list[str]) -> None:
    planned = api.plan(load_recipe(options.recipe, flags), options.world_size)
    print(as_json(asdict(planned)) if options.json else planned)


COMMAND = Command(
    run=run,
    options=Options,
    usage="(--recipe FILE | --dataset_name PATH) [options]",
    examples=["--recipe recipe.yaml --world_size 8"],
    takes_recipe_keys=True,
)
