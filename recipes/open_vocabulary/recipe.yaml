model_name_or_path: facebook/w2v-bert-2.0
num_hidden_layers: 15
freeze_layers: 15
cache_frozen_layers: true
add_adapter: true
output_hidden_size: 256
train:
  - {name: commonlanguage, path: commonlanguage/train.tsv, split: train, dev_share: 0.15, probability: 0.4}
  - {name: ahmed, path: read/ahmed, split: train, probability: 0.3}
  - {name: abubakr, path: read/abubakr, split: train, probability: 0.3}
eval:
  - {name: commonlanguage, path: commonlanguage/train.tsv, split: dev, dev_share: 0.15}
  - {name: ahmed, path: read/ahmed, split: dev}
  - {name: abubakr, path: read/abubakr, split: dev}
max_train_samples: 600
max_eval_samples: 50
normalization: folded
dtype: auto
batch_seconds: 30
max_steps: 2
eval_strategy: steps
average_checkpoints: 3
