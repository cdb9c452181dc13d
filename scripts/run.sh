#!/usr/bin/env bash
# Installs maxmoe if need be, and trains: scripts/run.sh [CONFIG] [key=value ...]. CONFIG defaults to quickstart.yml.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"
prepare_environment ""

if [ $# -eq 0 ] || [[ $1 == *=* && ! -f $1 ]]; then
  set -- quickstart.yml "$@"
fi
exec "$python" -m maxmoe.train "$@"
