# Sourced by the other scripts. `prepare_environment [EXTRA]` leaves $python pointing into a ready .venv.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv="$root/.venv"
python="$venv/bin/python"
unset PYTHONDONTWRITEBYTECODE  # Otherwise every process would compile what the install left.

# The pinned versions are tested on 3.12. 3.11 comes last, since it only gets an older JAX.
find_python() {
  local version candidate
  for version in ${1:-3.12 3.13 3.14 3.11}; do
    for candidate in "python$version" python3 python "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python \
      "/opt/homebrew/bin/python$version" "/usr/local/bin/python$version"; do
      if "$candidate" -c "import ensurepip, sys; sys.exit(not sys.version.startswith('$version.'))" 2>/dev/null; then
        echo "$candidate"
        return
      fi
    done
  done
  echo "maxmoe needs Python ${1:-3.11 to 3.14} with its venv module (on Debian: apt install python3-venv)." >&2
  echo "Install one, or name yours in PYTHON." >&2
  return 1
}

prepare_environment() {
  local extra=${1:-} base stamp wanted
  if ! "$python" --version >/dev/null 2>&1; then
    base=${PYTHON:-$(find_python "")} || exit 1
    echo "Making $venv with $("$base" --version)"
    "$base" -m venv --clear "$venv" || exit 1
  fi
  # Written last, so that an interrupted or outdated install is repeated.
  stamp="$venv/.installed-${extra:-core}"
  wanted="$root $(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)"
  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing maxmoe${extra:+[$extra]} and its pinned dependencies"
    "$python" -m pip --version >/dev/null 2>&1 || "$python" -m ensurepip >/dev/null || exit 1
    # Compiling all of the extras to bytecode takes minutes, and little of them is ever imported.
    (cd "$root" && "$python" -m pip install --quiet ${extra:+--no-compile} --constraint constraints.txt \
      --editable ".${extra:+[$extra]}") || exit 1
    echo "$wanted" >"$stamp"
  fi
}
