#!/usr/bin/env bash
# Usage: scripts/test.sh [pytest arguments]. Give `-m slow` for the rehearsals that take minutes.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
cd "$(dirname "$0")/.."
exec python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder -m "not slow" "$@"
