train:
- path: prepared
  name: tones
  split: train
eval:
- path: prepared
  name: tones
  split: dev
data_root: /tmp/v1
normalization: default
mix_by: clips
batch_seconds: 4.0
group_by_length: true
gain_db: 0.0
noise_prob: 0.5
noise_min_snr_db: 5.0
noise_max_snr_db: 20.0
reverb_prob: 0.3
model_name_or_path: base
init_head: checkpoint
checkpoint_script: auto
freeze_feature_encoder: false
freeze_layers: 0
freeze_encoder_steps: 0
overwrite_output_dir: false
ctc_zero_infinity: true
mask_time_prob: 0.05
do_train: true
do_eval: true
learning_rate: 0.005
warmup_steps: 0.1
num_train_epochs: 3.0
max_steps: 400
gradient_accumulation_steps: 1
seed: 42
logging_steps: 50
logging_nan_inf_filter: false
save_total_limit: 2
hub_private_repo: true
save_steps: 396.0
adam_beta2: 0.98
use_cpu: true
output_dir: finished
