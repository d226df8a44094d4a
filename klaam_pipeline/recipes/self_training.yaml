# The model of every round of run.sh: an adapter on w2v-BERT's cached layers, as in recipes/open_vocabulary.
# run.sh links CORPUS_DIR as `transcribed`, and adds student.yaml to this from the first round on.
model_name_or_path: facebook/w2v-bert-2.0
num_hidden_layers: 15
freeze_layers: 15
cache_frozen_layers: true
add_adapter: true
output_hidden_size: 192
adapter_kernel_size: 7
adapter_stride: 1
eval:
  - {name: transcribed, path: transcribed, split: dev}
normalization: spoken
dtype: auto
batch_seconds: 30
max_steps: 4000
learning_rate: 2e-3
adam_beta2: 0.98
weight_decay: 0.1
mask_time_length: 5
layerdrop: 0
final_dropout: 0.1
eval_strategy: steps
eval_steps: 500
save_steps: 500
save_total_limit: 1
average_checkpoints: 3
# A student has other values of the keys from here on.
train:
  - {name: transcribed, path: transcribed, split: train}
mask_time_prob: 0.1
mask_feature_prob: 0.3
