"""What a model is trained to do. A new task is a module here, and a line in TASKS."""

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling import pretrained
from klaam_pipeline.modeling.families import family_of
from klaam_pipeline.training.tasks.classification import Classification
from klaam_pipeline.training.tasks.recognition import Recognition
from klaam_pipeline.training.tasks.task import Task
from klaam_pipeline.training.tasks.whisper import WhisperRecognition

TASKS: list[type[Task]] = [
    Recognition,
    WhisperRecognition,
    Classification,
]
_FAMILIES = "wav2vec2, XLS-R, MMS, HuBERT, WavLM, w2v-BERT, omniASR CTC or Whisper"


def load_task(recipe: Recipe) -> Task:
    """Load the recipe's model for the task of that name which supports its family."""
    name = recipe.model_name_or_path
    config = pretrained.load_config(name)
    for task in TASKS:
        if task.name == recipe.task and task.supports(family_of(config)):
            return task(recipe)
    raise InputError(f"{name}: is a {config.model_type} model; give {_FAMILIES}")
