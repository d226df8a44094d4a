# accelerate launch --config_file configs/multi_gpu.yaml --num_processes GPUS run_recognition.py --recipe RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
main_process_port: 0 # any free one
