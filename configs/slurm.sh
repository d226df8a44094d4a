#!/usr/bin/env bash
# From the repository's root: sbatch configs/slurm.sh --recipe RECIPE --output_dir SHARED_FOLDER
# A job that is pre-empted or submitted again goes on from its last checkpoint.
#SBATCH --job-name=klaam
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=TERM@300
set -euo pipefail

# How long a launcher lets its ranks save after SIGTERM, in seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# One launcher on each node. The inner shell reads SLURM_NODEID, which differs between them.
# shellcheck disable=SC2016
srun bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launcher \
  --config_file configs/multi_node.yaml \
  --num_machines "$SLURM_JOB_NUM_NODES" \
  --num_processes $((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE)) \
  --main_process_ip "$first_node" \
  --main_process_port "${MAIN_PROCESS_PORT:-29500}" \
  run_recognition.py "$@"
