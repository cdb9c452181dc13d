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
    (cd "$root" && "$python" -m pip install --quiet --disable-pip-version-check ${extra:+--no-compile} --constraint constraints.txt \
      --editable ".${extra:+[$extra]}") || exit 1
    echo "$wanted" >"$stamp"
  fi
}

# The tests read the chat templates in TRL's wheel. They never import it, so it needs none of its dependencies.
add_chat_templates() {
  local version=1.20.0
  compgen -G "$venv/lib/*/site-packages/trl-$version.dist-info" >/dev/null && return
  "$python" -m pip install --quiet --disable-pip-version-check --no-compile --no-deps "trl==$version" || exit 1
}

# Tries to add the TPU compiler, which not every host or package index has. The GitHub workflow sets REQUIRE_LIBTPU.
try_libtpu() {
  "$python" -c "import importlib.util as u, sys; sys.exit(not u.find_spec('libtpu'))" && return
  "$python" -m pip install --quiet --retries 1 --constraint "$root/constraints.txt" libtpu >"$venv/libtpu.log" 2>&1 && return
  if [ -n "${REQUIRE_LIBTPU:-}" ]; then
    cat "$venv/libtpu.log" >&2
    exit 1
  fi
  echo "libtpu cannot be installed here, so the tests that need the TPU compiler are skipped, and only lowered for a TPU."
}

# Puts the GPU compiler on PYTHONPATH. It stays out of the environment itself, where JAX would look for a card at each start.
add_gpu_compiler() {
  local folder wanted
  [ "$(uname -sm)" = "Linux x86_64" ] || return 0
  folder="$venv/gpu-compiler" wanted=$(cksum <"$root/constraints.txt")
  if [ "$(cat "$folder/.installed" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing the GPU compiler"
    rm -rf "$folder"
    "$python" -m pip install --quiet --disable-pip-version-check --no-compile --no-deps --target "$folder" \
      --constraint "$root/constraints.txt" jax-cuda13-plugin jax-cuda13-pjrt nvidia-cuda-nvcc nvidia-nvvm || exit 1
    echo "$wanted" >"$folder/.installed"
  fi
  export PYTHONPATH="$folder${PYTHONPATH:+:$PYTHONPATH}"
}

# Runs a command in a network that has only loopback, where the system allows one, so that no cloud client can get out.
isolated() {
  local raise_loopback='
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
os.execvp(sys.argv[1], sys.argv[1:])'
  if unshare --map-root-user --net true 2>/dev/null; then
    exec unshare --map-root-user --net "$python" -c "$raise_loopback" "$@"
  fi
  echo "unshare cannot make a network of its own here, so the tests of buckets are skipped."
  exec "$@"
}
