# QASR: about 2,000 h of Al Jazeera broadcasts, in standard Arabic and dialects.
# Register at https://arabicspeech.org/qasr/. Its terms come with the download; treat it as for research only.
# data_root holds release/ and wav/.
model_name_or_path: facebook/wav2vec2-xls-r-300m
train:
  - {name: qasr, path: ., split: train, max_wmer: 80}
eval:
  - {name: qasr, path: ., split: dev}
protocol: mgb2
normalization: spoken
batch_seconds: 200  # for one 24 GB GPU
gradient_accumulation_steps: 4
max_steps: 80000
learning_rate: 1e-4
eval_strategy: steps
eval_steps: 2000
save_steps: 2000
average_checkpoints: 3
