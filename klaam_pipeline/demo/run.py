"""Fine-tune on the packaged corpora, and compare the model before and after."""

import logging
from collections.abc import Sequence
from pathlib import Path

from klaam_pipeline import terminal
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.training.run import run
from klaam_pipeline.training.validation_results import ValidationResult, samples

logger = logging.getLogger(__name__)

_HERE = Path(__file__).parent
_CLIPS_NAME = "demo-clips"
_SAMPLES_SHOWN = 4
_INTERRUPTED = "The demo was interrupted before it had a model; run it again to start over"


def run_demo(output_dir: Path, flags: Sequence[str] = ()) -> str:
    """Run the demo, and return the text to show for it."""
    clips = output_dir / _CLIPS_NAME
    folders = [f"--data_root={_HERE / 'corpora'}", f"--output_dir={output_dir}", f"--cache_dir={clips}"]
    # An earlier demo may be replaced without asking, but a user's own run may not.
    overwrite = f"--overwrite_output_dir={clips.is_dir()}"
    recipe = load_recipe(_HERE / "recipe.yaml", [*folders, overwrite, *flags])
    try:
        result = run(recipe)
    except KeyboardInterrupt:
        logger.info(_INTERRUPTED)
        raise
    if not result.finished:
        return _INTERRUPTED
    before = result.first_validation
    after = result.latest_validation
    if not (isinstance(before, ValidationResult) and isinstance(after, ValidationResult)):
        return f"The model is in {output_dir}"
    return _compare(before, after, output_dir)


def _compare(before: ValidationResult, after: ValidationResult, output_dir: Path) -> str:
    lines = [f"\nOn {len(after.utterances)} sentences of synthetic speech that the model did not train on:\n"]
    samples_before = samples(before.utterances, _SAMPLES_SHOWN)
    samples_after = samples(after.utterances, _SAMPLES_SHOWN)
    for old, new in zip(samples_before, samples_after, strict=True):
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
