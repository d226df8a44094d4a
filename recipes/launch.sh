#!/usr/bin/env bash
# What every recipe's run.sh does. Usage: launch.sh RECIPE_DIR CORPUS_DIR OUTPUT_DIR [flags]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
if [ $# -lt 3 ] || [[ $2 == -* || $3 == -* ]]; then
  echo "usage: $1/run.sh CORPUS_DIR OUTPUT_DIR [flags of klaam-pipeline train]" >&2
  exit 2
fi
command -v klaam-pipeline >/dev/null || source "$root/scripts/venv.sh"

flags=(--recipe "$1/recipe.yaml" --data_root "$2" --output_dir "$3" "${@:4}")
# Prepares the training data on all cores and shows any mistake in it, before GPUs are taken.
klaam-pipeline plan "${flags[@]}" >/dev/null

# accelerate gives each process one thread, which suits GPUs only.
command -v nvidia-smi >/dev/null || export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)}
script=run_recognition.py
! grep -q "^task: classification" "$1/recipe.yaml" || script=run_classifier.py
exec accelerate launch "$root/$script" "${flags[@]}"
