"""The fields of the installed TrainingArguments."""

import ast
from functools import cache
from importlib.util import find_spec
from pathlib import Path

# Values that would have no effect, or a wrong one, with what to do instead.
UNSUPPORTED = {
    "auto_find_batch_size": (True, "set batch_seconds to auto"),
    "dataloader_drop_last": (True, "remove it: no clip is dropped to even out batches"),
    "dataloader_in_order": (False, "remove it: batches follow the plan"),
    "average_tokens_across_devices": (False, "remove it: the loss is a mean over all ranks' labels"),
    "do_predict": (True, "list the test split under eval"),
    "ignore_data_skip": (True, "remove it: a resumed run goes on from the same batch at once"),
    "save_only_model": (True, "remove it: such a checkpoint would resume with a new optimiser"),
    "enable_jit_checkpoint": (True, "remove it: SIGTERM always saves a checkpoint"),
}
# Names in klaam's scripts and in earlier releases of transformers.
_FORMER_NAMES = {
    "evaluation_strategy": "eval_strategy",
    "freeze_feature_extractor": "freeze_feature_encoder",
    "max_val_samples": "max_eval_samples",
    "warmup_ratio": "warmup_steps",
}


def other_names() -> dict[str, str]:
    """Names that stand for another key. Checkpointing goes by what the installed release calls it."""
    old, new = "gradient_checkpointing", "activation_checkpointing"
    used, unused = (new, old) if new in trainer_keys() else (old, new)
    return _FORMER_NAMES | {unused: used, f"{unused}_kwargs": f"{used}_kwargs"}


@cache
def trainer_keys() -> dict[str, str]:
    """Each field's type annotation. They are read from the source: importing it loads torch, for seconds."""
    spec = find_spec("transformers")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("transformers is not installed")
    module = ast.parse(Path(spec.origin).with_name("training_args.py").read_bytes())
    (arguments,) = (node for node in module.body if getattr(node, "name", "") == "TrainingArguments")
    annotated = (node for node in ast.iter_child_nodes(arguments) if isinstance(node, ast.AnnAssign))
    keys = {ast.unparse(node.target): ast.unparse(node.annotation) for node in annotated}
    return {name: annotation for name, annotation in keys.items() if not name.startswith("_")}
