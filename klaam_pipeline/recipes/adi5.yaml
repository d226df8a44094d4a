# ADI-5: about 50 h of Al Jazeera in five dialects, from the MGB-3 challenge. For research.
# Ask for it at https://arabicspeech.org.
# data_root holds train/ and dev/, each with the folders EGY, GLF, LAV, MSA and NOR.
task: classification
model_name_or_path: openai/whisper-large-v3-turbo  # only its encoder is used
freeze_layers: 16
train:
  - {name: adi5, path: ., split: train, balance_by: dialect}
eval:
  - {name: adi5, path: ., split: dev}
crop_seconds: 10
batch_seconds: 160
gradient_accumulation_steps: 2
max_steps: 3000
learning_rate: 2e-5
mask_time_prob: 0.05
speed_perturbation: [0.9, 1.0, 1.1]
eval_strategy: steps
eval_steps: 300
save_steps: 300
average_checkpoints: 3
