#!/usr/bin/env bash
# Trains, labels the untranscribed audio, and trains again on both. The same command resumes at any point.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
if [ $# -lt 3 ] || [[ $1 == -* || $2 == -* || $3 == -* ]]; then
  echo "usage: $0 CORPUS_DIR UNTRANSCRIBED_DIR OUTPUT_DIR [--rounds N] [--teacher MODEL] [--lm FILE]" \
    "[--min_confidence NUMBER] [flags of klaam-pipeline train]" >&2
  exit 2
fi
corpus=$1 pile=$2 output=$3
shift 3
rounds=1 teacher='' lm='' min_confidence=0 flags=()
while [ $# -gt 0 ]; do
  [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
  case $1 in
    --rounds | --teacher | --lm | --min_confidence) printf -v "${1#--}" %s "${2:?$1 needs a value}" && shift ;;
    *) flags+=("$1") ;;
  esac
  shift
done
if ! [[ $rounds =~ ^[1-9][0-9]?$ && $min_confidence =~ ^(0|1|0?\.[0-9]+)$ && -d $corpus && -e $pile ]]; then
  echo "error: give two folders that exist, --rounds from 1 to 99, and --min_confidence from 0 to 1" >&2
  exit 2
fi
command -v klaam-pipeline >/dev/null || source "$here/../../scripts/venv.sh"
command -v nvidia-smi >/dev/null || export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$(getconf _NPROCESSORS_ONLN)}

train() { # RECIPE_DIR RUN
  "$here/../launch.sh" "$1" "$output" "$2" ${flags[@]+"${flags[@]}"}
  if [ ! -f "$2/all_results.json" ]; then
    echo "Training was stopped; the same command resumes it" >&2
    exit 0
  fi
}

mkdir -p "$output"
ln -sfn "$(cd "$corpus" && pwd)" "$output/transcribed"
train "$here" "$output/round-0"
runs=("$output/round-0")

for round in $(seq "$rounds"); do
  model=$output/round-$((round - 1))
  decoding=()
  if [ "$round" -eq 1 ] && [ -n "$teacher" ]; then
    model=$teacher
  elif [ -n "$lm" ]; then
    [ -f "$model/lm_weights.json" ] || klaam-pipeline tune "$corpus" --model "$model" --lm "$lm" --dtype auto
    decoding=(--lm "$lm")
  fi
  # --dev also keeps the corpus's dev and test recordings out of the labels.
  accelerate launch -m klaam_pipeline label "$pile" --model "$model" --dev "$corpus" \
    --output_dir "$output/labels-$round" ${decoding[@]+"${decoding[@]}"}

  recipe=$output/recipe-$round
  mkdir -p "$recipe"
  {
    sed '/^# A student has/,$d' "$here/recipe.yaml"
    sed "s/ROUND/$round/; s/MIN_CONFIDENCE/$min_confidence/; /^# In a student/d" "$here/student.yaml"
  } >"$recipe/recipe.yaml"
  train "$recipe" "$output/round-$round"
  runs+=("$output/round-$round")
done
klaam-pipeline compare "${runs[@]}" --output_dir "$output/comparison"
