# Every round of self-training: the default model, for the same length whatever the hours of audio.
# Name the corpora with --dataset_name. The run is sized for a CPU; on a GPU, raise batch_seconds.
max_steps: 4000
batch_seconds: 30
mix_by: seconds  # model-labelled clips differ in length from transcribed ones
