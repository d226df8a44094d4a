"""Convert a klaam_run.json of an earlier format version."""

from typing import Any

# The defaults when version 1 was written. Never update them: they say what those runs were trained with.
# Left out are the keys that resuming ignores, and those whose default followed from other keys.
_RECIPE_DEFAULTS: dict[str, Any] = {
    "max_train_samples": None,
    "max_eval_samples": None,
    "min_seconds": None,
    "max_seconds": None,
    "min_align_score": None,
    "normalization": "default",
    "protocol": None,
    "chars_to_ignore": None,
    "mix_by": "clips",
    "temperature": None,
    "group_by_length": True,
    "speed_perturbation": None,
    "gain_db": 0.0,
    "noise_prob": 0.5,
    "noise_min_snr_db": 5.0,
    "noise_max_snr_db": 20.0,
    "reverb_prob": 0.3,
    "model_name_or_path": "facebook/wav2vec2-xls-r-300m",
    "init_head": "checkpoint",
    "checkpoint_script": "auto",
    "target_lang": None,
    "adapters_only": None,
    "freeze_feature_encoder": True,
    "freeze_layers": 0,
    "freeze_encoder_steps": 0,
    "early_stopping_patience": None,
    "fast_path": None,
    "ctc_zero_infinity": True,
    "num_hidden_layers": None,
    "layerdrop": None,
    "attention_dropout": None,
    "activation_dropout": None,
    "hidden_dropout": None,
    "feat_proj_dropout": None,
    "final_dropout": None,
    "mask_time_prob": None,
    "mask_time_length": None,
    "mask_feature_prob": None,
    "mask_feature_length": None,
    "adapter_attn_dim": None,
}
_TRAINING_DEFAULTS: dict[str, Any] = {
    "do_train": True,
    "learning_rate": 3e-4,
    "warmup_steps": 0.1,
    "num_train_epochs": 3.0,
    "max_steps": -1,
    "seed": 42,
    "data_seed": None,
    "per_device_train_batch_size": None,
    "lr_scheduler_type": "linear",
    "lr_scheduler_kwargs": None,
    "optim": "adamw_torch_fused",
    "optim_args": None,
    "optim_target_modules": None,
    "weight_decay": 0.0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "max_grad_norm": 1.0,
    "bf16": None,
    "fp16": None,
    "tf32": None,
    "full_determinism": False,
    "torch_compile": False,
    "torch_compile_backend": None,
    "torch_compile_mode": None,
}


# What a run of version 2 did about the keys whose default has changed since, or that it lacked.
_VERSION_2_DEFAULTS: dict[str, Any] = {
    "model_name_or_path": "facebook/wav2vec2-xls-r-300m",
    "normalization": "default",
    "drop_unclear": False,
    "auto_dev": False,
    "build_lm": False,
}


def migrate_version_2(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a version 2 file in the form of version 3, which records the run's defaults."""
    values = _VERSION_2_DEFAULTS | stored["settings"]["values"]
    return stored | {"settings": stored["settings"] | {"values": values, "defaults": _VERSION_2_DEFAULTS}}


def migrate_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a version 1 file in the form of version 2. It stored only what differed from the defaults."""
    entries = stored["identity"]["fixed"] | stored["identity"]["adjustable"]
    settings = {
        "batches_per_step": entries.pop("ranks x gradient_accumulation_steps"),
        "sharded": entries.pop("FSDP"),
        "vocabulary": entries.pop("vocabulary"),
        "train_corpora": _pop_corpora(entries, "train"),
        "eval_corpora": _pop_corpora(entries, "eval"),
        "noise_files": entries.pop("noise_dir", {}).get("files"),
        "reverb_files": entries.pop("reverb_dir", {}).get("files"),
    }
    # With some schedulers, the default learning_rate was stored as null.
    written = {key: value for key, value in entries.items() if value is not None}
    settings["values"] = _RECIPE_DEFAULTS | _TRAINING_DEFAULTS | written
    return {
        "settings": settings,
        "batch_seconds": stored["batch_seconds"],
        "step": stored["step"],
        "sums": stored["tally"],
        "evaluation_due": stored["evaluation_due"],
    }


def _pop_corpora(entries: dict[str, Any], role: str) -> list[dict[str, Any]]:
    corpora = []
    for name in entries.pop(f"the list of {role} corpora"):
        probability = entries.pop(f"the probability of {role} corpus {name}")
        hashes = entries.pop(f"{role} corpus {name}")
        corpora.append({"name": name, "probability": probability, **hashes})
    return corpora
