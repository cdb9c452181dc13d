#!/usr/bin/env bash
# Rewrites constraints.txt for every extra, platform and Python version. Needs uv. Pass --upgrade to move the pins.
set -euo pipefail
cd "$(dirname "$0")/.."
uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 --no-annotate --quiet \
  --custom-compile-command scripts/pin.sh --output-file constraints.txt "$@"
