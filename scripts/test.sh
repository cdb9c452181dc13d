#!/usr/bin/env bash
# Installs what the tests need, and runs them: scripts/test.sh [pytest arguments].
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"
prepare_environment dev

cd "$root"
exec "$python" -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder "$@"
