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

# The defaults when version 2 was written, of the keys that a recipe then always held.
_VERSION_2_DEFAULTS: dict[str, Any] = _RECIPE_DEFAULTS | {
    "drop_unclear": False,
    "drop_digits": False,
    "drop_latin": False,
    "min_char_count": 0,
    "telephone_prob": 0.0,
    "stream_cache_gb": 10.0,
    "batch_seconds": 200.0,
    "cache_frozen_layers": False,
    "average_checkpoints": None,
    "dtype": None,
    "add_adapter": None,
    "output_hidden_size": None,
    "num_adapter_layers": None,
    "adapter_kernel_size": None,
    "adapter_stride": None,
    "learning_rate": 3e-4,
    "warmup_steps": 0.1,
    "num_train_epochs": 3.0,
    "max_steps": -1,
    "gradient_accumulation_steps": 1,
    "seed": 42,
}
_VERSION_2_CLASSIFIER_DEFAULTS: dict[str, Any] = {"learning_rate": 5e-5}
# The keys that came with version 3, each with the value that does what earlier runs did.
_ADDED_IN_VERSION_3: dict[str, Any] = {
    "auto_dev": False,
    "join_share": 0.0,
    "interleave_shards": False,
    "weight_by_speakers": False,
    "adapter_steps": 0,
    "encoder_learning_rate": None,
    "adapter_mask_prob": 0.0,
    "build_lm": False,
    "lm_text": None,
}


def migrate_version_2(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a version 2 file in the form of version 3, which adds the run's defaults and text rules."""
    settings = stored["settings"]
    defaults = _VERSION_2_DEFAULTS | _ADDED_IN_VERSION_3
    if settings["values"].get("task") == "classification":
        defaults |= _VERSION_2_CLASSIFIER_DEFAULTS
    values = defaults | settings["values"]
    # A key with any other value was given by the user, who still has to give it.
    used_defaults = {key: value for key, value in defaults.items() if values[key] == value}
    return stored | {"settings": settings | {"values": values, "defaults": used_defaults, "rules_version": 1}}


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
