# Common Voice Arabic: sentences read by volunteers. CC0.
# It is no longer on the Hugging Face Hub. Download it from the Mozilla Data Collective, whose terms of use
# also apply: https://datacollective.mozillafoundation.org
# data_root holds clips/, train.tsv and dev.tsv, or is a folder above them.
model_name_or_path: facebook/wav2vec2-xls-r-300m
train:
  - {name: common_voice, path: ., split: train}
eval:
  - {name: common_voice, path: ., split: dev}
normalization: spoken
batch_seconds: 200  # for one 24 GB GPU
gradient_accumulation_steps: 2
max_steps: 10000
learning_rate: 3e-4
eval_strategy: steps
eval_steps: 500
save_steps: 500
average_checkpoints: 3
