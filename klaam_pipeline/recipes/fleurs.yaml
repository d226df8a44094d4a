# FLEURS ar_eg: sentences read by Egyptian speakers. CC BY 4.0.
# Download it from https://huggingface.co/datasets/google/fleurs.
# data_root holds train.tsv, dev.tsv and audio/, or is a folder above them.
model_name_or_path: facebook/wav2vec2-xls-r-300m
train:
  - {name: fleurs, path: ., split: train}
eval:
  - {name: fleurs, path: ., split: dev}
normalization: spoken
batch_seconds: 200  # for one 24 GB GPU
gradient_accumulation_steps: 1
max_steps: 3000
learning_rate: 3e-4
eval_strategy: steps
eval_steps: 250
save_steps: 250
average_checkpoints: 3
max_seconds: 30
