# Sized for about five minutes on two CPU cores.
model_name_or_path: facebook/wav2vec2-base-960h
train:
  - {name: programmes, path: programmes, split: train, probability: 0.7}
  - {name: subtitled, path: subtitled, probability: 0.3}
eval:
  - {name: programmes, path: programmes, split: dev}
num_hidden_layers: 8  # the top four have specialised in English spelling
batch_seconds: 9
max_steps: 140
# Reaching 3e-4 within 14 steps can tip the model into emitting only blanks.
learning_rate: 1.5e-4
warmup_steps: 30
adam_beta2: 0.98
# A run this short has no time to overfit.
layerdrop: 0
attention_dropout: 0
activation_dropout: 0
hidden_dropout: 0
feat_proj_dropout: 0
final_dropout: 0
mask_time_prob: 0
eval_on_start: true
logging_steps: 10
save_strategy: "no"
