#!/usr/bin/env bash
# Installs what the tests need, and runs the quick ones: scripts/test.sh [--all] [pytest arguments].
# --all adds the slow ones.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"
prepare_environment dev
add_chat_templates
try_libtpu

selection=(-m "not slow")
if [ "${1:-}" = --all ]; then
  shift
  selection=(-m "")
  add_gpu_compiler
fi
cd "$root"
# Some tests wait for retries or for other processes, so there is a worker more than there are cores.
workers=$(($(getconf _NPROCESSORS_ONLN) + 1))
isolated "$python" -m pytest --numprocesses="$workers" --maxprocesses=4 --dist=loadfile --no-loadscope-reorder "${selection[@]}" "$@"
