#!/usr/bin/env bash
# Installs what the tests need, and runs the quick ones: scripts/test.sh [--all] [pytest arguments].
# --all adds the slow and the exhaustive ones.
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
# Compilers make many small objects, which glibc then keeps at hand for each thread.
export GLIBC_TUNABLES=glibc.malloc.tcache_count=2000:glibc.malloc.top_pad=16777216
# Some tests wait for retries or for other processes, so there is a worker more than there are cores.
workers=$(($(getconf _NPROCESSORS_ONLN) + 1))
isolated "$python" -m pytest --numprocesses="$workers" --maxprocesses=4 --dist=loadfile --no-loadscope-reorder "${selection[@]}" "$@"
