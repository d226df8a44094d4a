# On each machine, with output_dir on a disk that all share:
# accelerate launch --config_file configs/multi_node.yaml --num_machines M --num_processes ALL_GPUS \
#   --machine_rank R --main_process_ip FIRST_MACHINE run_recognition.py --recipe RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
