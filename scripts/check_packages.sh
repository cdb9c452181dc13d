#!/usr/bin/env bash
# Installs maxmoe as its users do, and trains outside the checkout: from the wheel on Python 3.12, and from a git URL
# on Python 3.11. The wheel and that repository are both made from the sdist.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"
prepare_environment dev
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$python" -m build --outdir . "$root" >build.log || { cat build.log && exit 1; }
mkdir source
tar -xzf maxmoe-*.tar.gz -C source --strip-components=1
git -C source init --quiet
git -C source add --all
git -C source -c user.name=check -c user.email=check@example.com -c commit.gpgsign=false commit --quiet --message=sdist

train_from() {
  local base
  base=$(find_python "$1")
  mkdir "$1" && cd "$1"
  "$base" -m venv venv
  venv/bin/python -m pip install --quiet --no-compile --constraint "$root/constraints.txt" "$2"
  venv/bin/python - <<'PYTHON'
import importlib.metadata as metadata

names = {found.name.lower() for found in metadata.distributions()} - {"pip", "setuptools"}
assert len(names) <= 95 and not names & {"torch", "tensorflow"}, sorted(names)
assert {"py.typed", "training.cc", "packed.h", "base.yml"} <= {file.name for file in metadata.files("maxmoe")}
print(len(names), "packages")
PYTHON
  venv/bin/python -m maxmoe.train smoke.yml
  test -d runs/smoke/checkpoints/6
}

(train_from 3.12 "$work"/maxmoe-*.whl) &
from_wheel=$!
(train_from 3.11 "git+file://$work/source")
wait "$from_wheel"
