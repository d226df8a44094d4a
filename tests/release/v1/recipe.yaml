model_name_or_path: base
train: [{name: tones, path: prepared, split: train}]
eval: [{name: tones, path: prepared, split: dev}]
batch_seconds: 4
max_steps: 400
save_steps: 396
learning_rate: 5e-3
adam_beta2: 0.98
mask_time_prob: 0.05
freeze_feature_encoder: false
use_cpu: true
