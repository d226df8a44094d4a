# MASC: about 1,000 h of YouTube speech in many dialects. It is listed as CC BY 4.0, and some mirrors say
# non-commercial: check at https://ieee-dataport.org/open-access/masc-massive-arabic-speech-corpus.
# data_root holds audios/, subtitles/ and subsets/.
model_name_or_path: facebook/wav2vec2-xls-r-300m
train:
  - {name: masc, path: ., split: train}
eval:
  - {name: clean, path: ., split: dev, config: clean}
  - {name: noisy, path: ., split: dev, config: noisy}
normalization: spoken
batch_seconds: 200  # for one 24 GB GPU
gradient_accumulation_steps: 4
max_steps: 50000
learning_rate: 1e-4
eval_strategy: steps
eval_steps: 2000
save_steps: 2000
average_checkpoints: 3
