#!/usr/bin/env bash
# Usage: recipes/open_vocabulary/run.sh CORPUS_DIR OUTPUT_DIR [flags]
# Trains the default model with its language model, and scores both test sets.
set -euo pipefail
here=$(dirname "$0")
corpora=${1-} run=${2-}
"$here/../launch.sh" "$here" "${@:1:2}" --lm_text "$corpora/captions.txt.gz" "${@:3}"

command -v klaam-pipeline >/dev/null || source "$here/../../scripts/venv.sh"
if [ ! -f "$run/all_results.json" ]; then
  echo "Training was stopped; the same command resumes it" >&2
  exit 0
fi

scoring=(--model "$run" --normalization folded)
klaam-pipeline evaluate "$corpora/commonlanguage" --split dev --output_dir "$run/scores/commonlanguage" "${scoring[@]}"
klaam-pipeline evaluate "$corpora/masc" --output_dir "$run/scores/masc" "${scoring[@]}"
