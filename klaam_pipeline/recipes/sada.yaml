# SADA: 668 h of Saudi television. CC BY-NC-SA 4.0, so not for commercial use.
# Download it from https://www.kaggle.com/datasets/sdaiancai/sada2022.
# data_root holds train.csv, valid.csv and the folders of recordings.
model_name_or_path: facebook/wav2vec2-xls-r-300m
train:
  - {name: sada, path: ., split: train}
eval:
  - {name: sada, path: ., split: dev}
normalization: spoken
batch_seconds: 200  # for one 24 GB GPU
gradient_accumulation_steps: 4
max_steps: 40000
learning_rate: 1e-4
eval_strategy: steps
eval_steps: 2000
save_steps: 2000
average_checkpoints: 3
max_seconds: 30
