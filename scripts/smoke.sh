#!/usr/bin/env bash
# For your own CI: trains, resumes, decodes and exports through the command line, in a folder that is then removed.
# It uses the Python in PYTHON, which must have maxmoe, or else sets one up as scripts/run.sh does.
set -euo pipefail
if [ -n "${PYTHON:-}" ] && "$PYTHON" -I -c "import maxmoe" 2>/dev/null; then
  python=$("$PYTHON" -c "import sys; print(sys.executable)")
else
  # shellcheck source=scripts/environment.sh
  source "$(dirname "$0")/environment.sh"
  prepare_environment ""
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Runs a command, and fails unless its output has the given text.
expect() {
  echo "== ${*:2}"
  "$python" -m "maxmoe.$2" "${@:3}" | tee output
  grep -aqF -- "$1" output || { echo "Expected to see: $1" >&2 && exit 1; }
}

small=(smoke.yml base_num_decoder_layers=2 num_experts=4 remat_policy=none learning_rate_schedule_steps=6)
expect "checkpoints/3" train "${small[@]}" steps=3 eval_interval=-1
expect "Resuming at step 3" train "${small[@]}"
expect "import " decode runs/smoke/config.yml "prompt=import " max_new_tokens=16 moe_quant=w4a16
expect "a deepseek_v3 model in fp8_block" export runs/smoke/config.yml export_path=exported export_format=fp8_block
expect "fsdp 2 x expert 2" train "${small[@]}" run_name=mesh load_parameters_path=runs/smoke/checkpoints/6 \
  quantization=fp8_full cpu_devices=4 ici_expert_parallelism=2 per_device_batch_size=1 steps=2 eval_interval=-1
echo "The smoke runs passed."
