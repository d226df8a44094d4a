#!/usr/bin/env bash
# Usage: recipes/open_vocabulary/run.sh CORPUS_DIR OUTPUT_DIR [flags]
# Trains, builds a language model, tunes its weights, and scores both test sets.
set -euo pipefail
here=$(dirname "$0")
"$here/../launch.sh" "$here" "$@"

corpora=$1 run=$2
command -v klaam-pipeline >/dev/null || source "$here/../../scripts/venv.sh"
if [ ! -f "$run/all_results.json" ]; then
  echo "Training was stopped; the same command resumes it" >&2
  exit 0
fi

decoding=(--model "$run" --lm "$run/lm.arpa")
klaam-pipeline lm "$run" "$corpora/captions.txt.gz" --normalization folded --output "$run/lm.arpa"
# The speakers that recipe.yaml sets aside.
klaam-pipeline tune "$corpora/commonlanguage/train.tsv" --dev_share 0.15 --split dev --dtype auto "${decoding[@]}"
klaam-pipeline evaluate "$corpora/commonlanguage" --split dev --output_dir "$run/scores/commonlanguage" "${decoding[@]}"
klaam-pipeline evaluate "$corpora/masc" --output_dir "$run/scores/masc" "${decoding[@]}"
