#!/usr/bin/env bash
# Builds an image, and pushes it if asked: scripts/build_image.sh cpu|tpu|cuda IMAGE [--push].
set -euo pipefail
if [[ $# -lt 2 || $# -gt 3 || ! $1 =~ ^(cpu|tpu|cuda)$ || ${3:---push} != --push ]]; then
  echo "Usage: $0 cpu|tpu|cuda IMAGE [--push]" >&2
  exit 2
fi
if ! command -v docker >/dev/null; then
  echo "docker is not installed. See https://docs.docker.com/get-docker/" >&2
  exit 2
fi
cd "$(dirname "$0")/.."

# Accelerator hosts are x86, also when this machine is not.
options=(--file docker/Dockerfile --build-arg "ACCELERATOR=$1" --tag "$2")
[ "$1" = cpu ] || options+=(--platform linux/amd64)
docker build "${options[@]}" .
[ $# -eq 2 ] || docker push -- "$2"
