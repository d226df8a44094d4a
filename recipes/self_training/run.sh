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

# A language model that is given takes the place of each round's own.
[ -z "$lm" ] || flags=(--no_build_lm ${flags[@]+"${flags[@]}"})

train() { # RECIPE_DIR RUN [flags]
  "$here/../launch.sh" "$1" "$output" "${@:2}" ${flags[@]+"${flags[@]}"}
  if [ ! -f "$2/all_results.json" ]; then
    echo "Training was stopped; the same command resumes it" >&2
    exit 0
  fi
}

mkdir -p "$output"
ln -sfn "$(cd "$corpus" && pwd)" "$output/transcribed"
train "$here" "$output/round-0" --dataset_name transcribed
runs=("$output/round-0")

# Either flag keeps the recordings that the rounds are scored on out of the labels. --dev also measures the
# teacher, which needs a dev split of the corpus's own.
held_out=--exclude
if klaam-pipeline plan --data_root "$output" --dataset_name transcribed --eval_split_name dev \
  ${flags[@]+"${flags[@]}"} >/dev/null 2>&1; then
  held_out=--dev
fi

for round in $(seq "$rounds"); do
  model=$output/round-$((round - 1))
  decoding=()
  if [ "$round" -eq 1 ] && [ -n "$teacher" ]; then
    model=$teacher
  elif [ -n "$lm" ]; then
    decoding=(--lm "$lm")
    if [ "$held_out" = --dev ] && [ ! -f "$model/lm_weights.json" ]; then
      klaam-pipeline tune "$corpus" --model "$model" --lm "$lm" --dtype auto
    fi
  fi
  accelerate launch -m klaam_pipeline label "$pile" --model "$model" "$held_out" "$corpus" \
    --output_dir "$output/labels-$round" ${decoding[@]+"${decoding[@]}"}

  # Stronger masking, so that the student cannot just copy its teacher.
  student=("$output/round-$round" --probabilities 0.4 0.6 --mask_time_prob 0.2)
  if [ "$min_confidence" = 0 ]; then
    train "$here" "${student[@]}" --dataset_name transcribed "labels-$round"
  else # --where would apply to both corpora, so the threshold needs a train list
    mkdir -p "$output/recipe-$round"
    cat "$here/recipe.yaml" - >"$output/recipe-$round/recipe.yaml" <<EOF
train:
  - transcribed
  - {path: labels-$round, where: {confidence: {min: $min_confidence}}}
EOF
    train "$output/recipe-$round" "${student[@]}"
  fi
  runs+=("$output/round-$round")
done
klaam-pipeline compare "${runs[@]}" --output_dir "$output/comparison"
