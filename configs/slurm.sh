#!/usr/bin/env bash
# From the repository's root: sbatch configs/slurm.sh --recipe RECIPE --output_dir SHARED_FOLDER
# A job that is pre-empted or submitted again resumes from its last checkpoint.
#SBATCH --job-name=klaam
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=USR1@300
set -euo pipefail

# In Slurm 22.05 to 23.02, srun does not inherit --cpus-per-task, and would give a node's ranks one core.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
# How long a launcher lets its ranks save when pre-emption sends it SIGTERM. In torch 2.11 it is always 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Runs on each node. The time limit's warning stops the ranks and not their launcher, so they have all 300 s.
launch() {
  (trap '' USR1 && exec accelerate launch --machine_rank "$SLURM_NODEID" "$@") &
  local launcher=$!
  trap 'pkill -TERM -P "$launcher"' USR1 TERM
  while kill -0 "$launcher" 2>/dev/null; do
    wait "$launcher" # a signal ends the wait early
  done
  wait "$launcher"
}

srun bash -c "$(declare -f launch); launch \"\$@\"" launcher \
  --config_file configs/multi_node.yaml \
  --num_machines "$SLURM_JOB_NUM_NODES" \
  --num_processes $((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE)) \
  --main_process_ip "$first_node" \
  --main_process_port "${MAIN_PROCESS_PORT:-29500}" \
  run_recognition.py "$@"
