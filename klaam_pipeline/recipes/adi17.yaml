# ADI-17: 3,000 h of YouTube in 17 dialects, from the MGB-5 challenge. For research.
# Its lists are at https://github.com/swshon/arabic-dialect-identification.
# data_root holds their data/ folder, and anywhere below it an audio file for each video or each segment.
task: classification
model_name_or_path: openai/whisper-large-v3-turbo  # only its encoder is used
freeze_layers: 16
train:
  - {name: adi17, path: ., split: train, balance_by: dialect}
eval:
  - {name: adi17, path: ., split: dev}
crop_seconds: 10
batch_seconds: 160
gradient_accumulation_steps: 4
max_steps: 30000
learning_rate: 2e-5
mask_time_prob: 0.05
eval_strategy: steps
eval_steps: 2000
save_steps: 2000
average_checkpoints: 3
