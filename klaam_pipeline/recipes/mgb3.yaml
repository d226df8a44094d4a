# MGB-3: about 16 h of Egyptian Arabic from YouTube, of which adapt is the training split.
# Register at https://arabicspeech.org/mgb3/. Its terms come with the download; treat it as for research only.
# data_root holds wav/, adapt/ and dev/.
model_name_or_path: facebook/wav2vec2-xls-r-300m
train:
  - {name: mgb3, path: ., split: train}
eval:
  - {name: mgb3, path: ., split: dev}
protocol: mgb3  # with four annotators, also MR-WER and AV-WER
normalization: spoken
batch_seconds: 200  # for one 24 GB GPU
gradient_accumulation_steps: 1
max_steps: 3000
learning_rate: 3e-4
eval_strategy: steps
eval_steps: 250
save_steps: 250
average_checkpoints: 3
