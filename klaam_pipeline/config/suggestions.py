"""Suggest the setting that was meant by an unknown name."""

from collections.abc import Collection
from difflib import get_close_matches

_MIN_SIMILARITY = 0.78  # passes a typo or two, but not logging_dir for logging_steps

# Each setting, with what other toolkits call it. Where two share a name, the first that applies wins.
_ALIASES = {
    "learning_rate": "lr peak_lr max_lr",
    "num_train_epochs": "epoch epochs num_epochs n_epochs max_epochs",
    "max_steps": "steps num_steps train_steps num_train_steps iterations max_iters max_update",
    "batch_seconds": "batch_size batch bs train_batch_size batch_duration max_tokens",
    "gradient_accumulation_steps": "grad_accum accumulate_grad_batches accumulation_steps update_freq",
    "max_grad_norm": "grad_clip clip_grad clip_norm gradient_clip_val",
    "weight_decay": "wd",
    "warmup_steps": "warmup warmup_updates",
    "lr_scheduler_type": "scheduler lr_scheduler schedule",
    "optim": "optimizer optimiser",
    "dtype": "precision mixed_precision amp torch_dtype",
    "use_cpu": "cpu no_cuda device",
    "resume_from_checkpoint": "resume",
    "report_to": "logger wandb tensorboard logging_dir",
    "model_name_or_path": "model_name model_path model_id checkpoint pretrained",
    "model": "model_name_or_path model_name model_path model_id checkpoint",
    "output_dir": "output out out_dir outdir save_dir exp_dir",
    "output": "output_dir output_file out",
    "dataset_name": "dataset data corpus path data_dir data_path train_file manifest",
    "path": "dataset dataset_name data corpus source dir folder file manifest",
    "probability": "weight prob p share ratio sampling_weight",
    "train_split_name": "split train_split",
    "eval_split_name": "eval_split dev_split validation_split_name",
    "eval": "dev valid validation",
    "dataset_config_name": "subset language lang",
    "config": "dataset_config_name subset language lang",
    "text_column": "text_column_name transcript_column",
    "audio_column": "audio_column_name",
    "where": "filter select",
    "label_column": "label label_column_name",
    "dev_share": "validation_split val_size val_ratio dev_size dev_ratio",
    "test_share": "test_size test_ratio",
    "max_seconds": "max_duration max_duration_in_seconds max_length",
    "min_seconds": "min_duration min_duration_in_seconds min_length",
    "dataloader_num_workers": "num_workers workers",
    "num_workers": "workers jobs num_proc preprocessing_num_workers",
    "world_size": "gpus num_gpus num_processes",
    "lm": "language_model arpa kenlm",
    "lm_weight": "alpha",
    "word_bonus": "beta word_score word_insertion_penalty",
    "beam_size": "beam beams beam_width num_beams",
    "window_seconds": "chunk_length_s chunk_length chunk_seconds",
    "target_lang": "language lang",
    "reference": "ref refs",
    "hypothesis": "hyp hyps hypotheses predictions",
}


def nearest_setting(name: str, known: Collection[str]) -> str | None:
    """Return the known setting that `name` is an alias or a misspelling of, or None if nothing is near."""
    name = name.lower()
    for setting, aliases in _ALIASES.items():
        if setting in known and name in aliases.split():
            return setting
    matches = get_close_matches(name, known, n=1, cutoff=_MIN_SIMILARITY)
    if matches:
        return matches[0]
    longer_names = [setting for setting in known if f"_{name}_" in f"_{setting}_"]
    return longer_names[0] if len(longer_names) == 1 else None
