# Every recipe key of the first release, with a value that is not its default.
train:
  - name: one
    path: corpus
    split: train
    probability: 1
    format: table
    script: native
    config: ar
    channel: 2
    max_wmer: 50
    tier: words
    word_times: words.ctm
    join_seconds: 8
    dev_share: 0.1
    test_share: 0.1
    audio_column: a
    text_column: t
    start_column: s
    end_column: e
    duration_column: d
    speaker_column: who
    id_column: key
eval:
  - {name: two, path: corpus, split: dev}
dataset_config_name: ar
train_split_name: train+dev
eval_split_name: test
max_train_samples: 100
max_eval_samples: 10
data_root: corpora
cache_dir: cache
preprocessing_num_workers: 3
min_seconds: 1
max_seconds: 15
min_align_score: 0.2
normalization: folded
protocol: mgb3
chars_to_ignore: [",", "?"]
mix_by: seconds
temperature: 2
batch_seconds: auto
group_by_length: false
speed_perturbation: [0.9, 1.0, 1.1]
gain_db: 6
noise_dir: noise
noise_prob: 0.4
noise_min_snr_db: 0
noise_max_snr_db: 15
reverb_dir: rooms
reverb_prob: 0.2
model_name_or_path: facebook/mms-1b-all
init_head: random
checkpoint_script: buckwalter
target_lang: ary
adapters_only: true
freeze_feature_encoder: false
freeze_layers: 2
freeze_encoder_steps: 100
early_stopping_patience: 3
fast_path: false
overwrite_output_dir: true
ctc_zero_infinity: false
num_hidden_layers: 8
layerdrop: 0.05
attention_dropout: 0.05
activation_dropout: 0.05
hidden_dropout: 0.05
feat_proj_dropout: 0.05
final_dropout: 0.05
mask_time_prob: 0.1
mask_time_length: 5
mask_feature_prob: 0.1
mask_feature_length: 16
adapter_attn_dim: 16
