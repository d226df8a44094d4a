# MGB-2: about 1,200 h of Al Jazeera broadcasts, mostly Modern Standard Arabic.
# Register at https://arabicspeech.org/mgb2/. QCRI licenses it for research only; do not redistribute it.
# data_root holds train/ and dev/.
model_name_or_path: facebook/wav2vec2-xls-r-300m
train:
  - {name: mgb2, path: ., split: train, max_wmer: 80}
eval:
  - {name: mgb2, path: ., split: dev}
protocol: mgb2
normalization: spoken
batch_seconds: 200  # for one 24 GB GPU
gradient_accumulation_steps: 4
max_steps: 60000
learning_rate: 1e-4
eval_strategy: steps
eval_steps: 2000
save_steps: 2000
average_checkpoints: 3
