# One model for Egyptian, Moroccan and read standard Arabic.
# data_root holds mgb3/, mgb5/ and common_voice/; their own recipes give the sources and the terms.
model_name_or_path: facebook/wav2vec2-xls-r-300m
train:
  - {name: egyptian, path: mgb3, split: train, probability: 0.2}
  - {name: moroccan, path: mgb5, split: train, probability: 0.3}
  - {name: standard, path: common_voice, split: train, probability: 0.5}
eval:
  - {name: egyptian, path: mgb3, split: dev}
  - {name: moroccan, path: mgb5, split: dev}
  - {name: standard, path: common_voice, split: dev}
mix_by: seconds
normalization: spoken
batch_seconds: 200  # for one 24 GB GPU
gradient_accumulation_steps: 3
max_steps: 10000
learning_rate: 3e-4
eval_strategy: steps
eval_steps: 500
save_steps: 500
average_checkpoints: 3
