"""The headings under which `train --help` lists the recipe keys."""

DATA = "training data"
FILTERS = "clip filters and text normalisation"
MODEL = "model"
CLASSIFICATION = "classification, such as dialect identification"
OUTPUT = "output and checkpoints"
OPTIMIZER = "training length and optimiser"
BATCHING = "batching and mixing corpora"
EVALUATION = "evaluation and logging"
LANGUAGE_MODEL = "language model"
FREEZING = "freezing"
AUGMENTATION = "augmentation"
DROPOUT = "dropout and SpecAugment (by default as in the checkpoint, except for w2v-BERT)"
ADAPTERS = "adapters"
HARDWARE = "precision, memory and speed"
HUB = "Hugging Face Hub"

IN_ORDER = (
    DATA,
    MODEL,
    OUTPUT,
    OPTIMIZER,
    BATCHING,
    EVALUATION,
    LANGUAGE_MODEL,
    HARDWARE,
    FILTERS,
    CLASSIFICATION,
    FREEZING,
    AUGMENTATION,
    DROPOUT,
    ADAPTERS,
    HUB,
)
