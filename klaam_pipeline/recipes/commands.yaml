# Arabic Speech Commands v1 (Ghandoura, Hjabo and Al Dakkak; CC BY 4.0), joined into long recordings.
# data_root holds mgb3/ and subtitled/. The run is sized for two CPU cores.
model_name_or_path: facebook/wav2vec2-base-960h
num_hidden_layers: 8  # the top four have specialised in English spelling
train:
  - {name: mgb3, path: mgb3, split: train, probability: 0.7}
  - {name: subtitled, path: subtitled, probability: 0.3}
eval:
  - {name: mgb3, path: mgb3, split: dev}
normalization: spoken
batch_seconds: 12
gradient_accumulation_steps: 1
max_steps: 550
learning_rate: 3e-4
adam_beta2: 0.98
mask_time_prob: 0.1
join_share: 0  # the clips are joined words already
# A run this short has little time to overfit.
layerdrop: 0
attention_dropout: 0
activation_dropout: 0
hidden_dropout: 0
feat_proj_dropout: 0
final_dropout: 0
eval_strategy: steps
eval_steps: 275
save_steps: 275
save_total_limit: 1
