model_name_or_path: base
train: [{name: tones, path: prepared, split: train}]
eval: [{name: tones, path: prepared, split: dev}]
batch_seconds: 1.5
max_steps: 8
learning_rate: 5e-3
mask_time_prob: 0.05
mask_time_length: 2
