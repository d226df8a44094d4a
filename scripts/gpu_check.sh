#!/usr/bin/env bash
# Usage: scripts/gpu_check.sh [--report FILE] [--tiny]
# Tests and times the GPU path in under nine minutes, offline, and writes one report.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
if [ -z "${PYTHON:-}" ] && [ -x "$here/../.venv/bin/python" ] && ! command -v klaam-pipeline >/dev/null; then
  PYTHON=$here/../.venv/bin/python
fi
exec "${PYTHON:-python3}" "$here/gpu_check.py" "$@"
