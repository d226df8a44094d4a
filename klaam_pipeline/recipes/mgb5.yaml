# MGB-5: Moroccan Arabic from YouTube.
# Register at https://arabicspeech.org/mgb5/. Its terms come with the download; treat it as for research only.
# data_root holds train/ and dev/.
model_name_or_path: facebook/wav2vec2-xls-r-300m
train:
  - {name: mgb5, path: ., split: train}
eval:
  - {name: mgb5, path: ., split: dev}
normalization: spoken
batch_seconds: 200  # for one 24 GB GPU
gradient_accumulation_steps: 2
max_steps: 6000
learning_rate: 3e-4
eval_strategy: steps
eval_steps: 500
save_steps: 500
average_checkpoints: 3
