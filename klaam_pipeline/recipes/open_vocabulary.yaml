# Open-vocabulary Arabic from 4.5 hours of read speech. The run is sized for two CPU cores.
# data_root holds commonlanguage/, read/, masc/ and captions.txt.gz; docs/guides/recipes.md gives their sources.
model_name_or_path: facebook/w2v-bert-2.0
num_hidden_layers: 15  # letters are harder to read from the layers above
freeze_layers: 15
cache_frozen_layers: true
add_adapter: true
output_hidden_size: 192
adapter_kernel_size: 7
adapter_stride: 1  # keeps 50 frames a second
train:
  # The smallest corpus has all but two of the speakers, so it is repeated most.
  - {name: commonlanguage, path: commonlanguage/train.tsv, split: train, dev_share: 0.15, probability: 0.4}
  - {name: ahmed, path: read/ahmed, split: train, probability: 0.3}
  - {name: abubakr, path: read/abubakr, split: train, probability: 0.3}
eval:
  # Speakers set aside from train.tsv. commonlanguage's own dev split is kept for the test.
  - {name: commonlanguage, path: commonlanguage/train.tsv, split: dev, dev_share: 0.15}
  - {name: ahmed, path: read/ahmed, split: dev}
  - {name: abubakr, path: read/abubakr, split: dev}
max_eval_samples: 90
normalization: folded
dtype: auto
batch_seconds: 30
max_steps: 7000
learning_rate: 2e-3
adam_beta2: 0.98
weight_decay: 0.1
mask_time_prob: 0.1
mask_time_length: 5
mask_feature_prob: 0.3
layerdrop: 0
final_dropout: 0.1
eval_strategy: steps
eval_steps: 500
save_steps: 1000
save_total_limit: 1
average_checkpoints: 3
