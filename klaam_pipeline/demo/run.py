"""Fine-tune on the packaged corpora, and compare the model before and after."""

from collections.abc import Sequence
from pathlib import Path

from klaam_pipeline import terminal
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.training.run import run
from klaam_pipeline.training.validation_results import ValidationResult, samples

_HERE = Path(__file__).parent
_CLIPS_NAME = "demo-clips"


def run_demo(output_dir: Path, flags: Sequence[str] = ()) -> str:
    clips = output_dir / _CLIPS_NAME
    folders = [f"--data_root={_HERE / 'corpora'}", f"--output_dir={output_dir}", f"--cache_dir={clips}"]
    # An earlier demo may be replaced unasked, and a run of the user's own may not.
    replace = f"--overwrite_output_dir={clips.is_dir()}"
    evaluations = run(load_recipe(_HERE / "recipe.yaml", [*folders, replace, *flags]))
    return _compare(evaluations[0], evaluations[-1], output_dir) if evaluations else ""


def _compare(before: ValidationResult, after: ValidationResult, output_dir: Path) -> str:
    lines = [f"\nOn {len(after.utterances)} sentences of synthetic speech that the model did not train on:\n"]
    for old, new in zip(samples(before.utterances, 4), samples(after.utterances, 4), strict=True):
        lines += [
            f"  reference: {after.rules(new.references[0])}",
            f"  before:    {old.text}",
            f"  after:     {new.text}",
            "",
        ]
    lines += [
        f"CER before: {before.metrics['cer']:.1%}",
        f"CER after:  {after.metrics['cer']:.1%} ({after.step} steps)",
        f"The model is in {output_dir}",
    ]
    return terminal.printable("\n".join(lines))
