# accelerate launch --config_file configs/one_gpu.yaml run_recognition.py --recipe RECIPE
# The precision follows the GPU. Add --gpu_ids N to choose one.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
