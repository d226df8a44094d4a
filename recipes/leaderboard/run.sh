#!/usr/bin/env bash
# Usage: recipes/leaderboard/run.sh MODEL MANIFEST_DIR OUTPUT_DIR [flags of klaam-pipeline evaluate]
# Scores a model as the Open Universal Arabic ASR Leaderboard does. MANIFEST_DIR holds its six manifests, from
# https://github.com/Natural-Language-Processing-Elm/open_universal_arabic_asr_leaderboard, and their audio below it.
set -euo pipefail
if [ $# -lt 3 ] || [[ $1 == -* || $2 == -* || $3 == -* ]]; then
  echo "usage: $0 MODEL MANIFEST_DIR OUTPUT_DIR [flags of klaam-pipeline evaluate]" >&2
  exit 2
fi
command -v klaam-pipeline >/dev/null || source "$(dirname "$0")/../../scripts/venv.sh"

shopt -s nullglob
manifests=("$2"/*.json "$2"/*.jsonl)
if [ ${#manifests[@]} -eq 0 ]; then
  echo "error: $2: holds no .json or .jsonl manifest; give the folder of the leaderboard's" >&2
  exit 2
fi
[ ${#manifests[@]} -eq 6 ] || echo "warning: $2 has ${#manifests[@]} manifests, and the leaderboard's mean is of 6" >&2

for manifest in "${manifests[@]}"; do
  name=$(basename "${manifest%.*}")
  klaam-pipeline evaluate "$manifest" --model "$1" --protocol leaderboard --output_dir "$3/$name" "${@:4}" >&2
  # Scored again from the output, in which a row that became no clip counts as wrong.
  output=$3/$name/leaderboard.jsonl
  klaam-pipeline score --hypothesis "$output" --reference "$output" --protocol leaderboard --json >"$3/$name/score.json"
  rates=$(sed -nE 's/^  "(wer|cer)": ([^,]+),$/\2/p' "$3/$name/score.json" | paste -s -)
  printf '%s\t%s\n' "$name" "$rates"
done | awk -F '\t' '
  BEGIN { format = "%-28s %7.2f %7.2f\n"; printf "%-28s %7s %7s\n", "set", "WER", "CER" }
  { printf format, $1, 100 * $2, 100 * $3; wer += $2; cer += $3 }
  END { if (NR == '${#manifests[@]}') printf format, "mean", 100 * wer / NR, 100 * cer / NR }'
