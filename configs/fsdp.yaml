# For a model whose weights and optimiser crowd one GPU, such as XLS-R 2B. Otherwise multi_gpu.yaml is faster.
# accelerate launch --config_file configs/fsdp.yaml --num_processes GPUS run_recognition.py --recipe RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
main_process_port: 0 # any free one
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT # so that checkpoints are plain transformers models
  fsdp_cpu_ram_efficient_loading: false # every rank builds the new head and tries the worst batches
  fsdp_offload_params: false
  fsdp_activation_checkpointing: false # use --gradient_checkpointing, which the out-of-memory check knows of
