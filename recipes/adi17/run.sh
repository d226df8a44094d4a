#!/usr/bin/env bash
# Usage: recipes/adi17/run.sh CORPUS_DIR OUTPUT_DIR [flags]
exec "$(dirname "$0")/../launch.sh" "$(dirname "$0")" "$@"
