#!/usr/bin/env bash
# Trains from, saves to and resumes from gs://, against an emulator on loopback in a network with nothing else on it.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"
if [ "${1:-}" != --inside ]; then
  prepare_environment dev
  exec unshare --map-root-user --net "$0" --inside
fi
ip link set lo up
work=$(mktemp -d)
cd "$work"
"$python" "$root/scripts/bucket_emulator.py" &>emulator.log &
emulator=$!
trap 'kill $emulator; rm -rf "$work"' EXIT

# One for each client: gcsfs, Google's own, and TensorStore.
export STORAGE_EMULATOR_HOST=http://127.0.0.1:9023 TENSORSTORE_GCS_HTTP_URL=http://127.0.0.1:9023
export FSSPEC_GCS_TOKEN=anon NO_GCE_CHECK=true GCE_METADATA_ROOT=127.0.0.1:9023 GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT=false
until (: </dev/tcp/127.0.0.1/9023) 2>/dev/null; do sleep 0.2; done
"$python" - <<'PYTHON'
import gzip, json
from maxmoe.paths import as_path

records = "".join(json.dumps({"text": f"{i} squared is {i * i}"}) + "\n" for i in range(5000)).encode()
as_path("gs://bucket/data/a.jsonl").write_bytes(records)
as_path("gs://bucket/data/b.json.gz").write_bytes(gzip.compress(records))
PYTHON

keys=(smoke.yml base_num_decoder_layers=1 num_experts=1 dataset_type=grain grain_train_files=gs://bucket/data
  "grain_eval_files=gs://bucket/data/a.*" learning_rate_schedule_steps=6 max_num_checkpoints_to_keep=2 checkpoint_period=2)
"$python" -m maxmoe.train "${keys[@]}" base_output_directory=gs://bucket/runs steps=3
"$python" -m maxmoe.train "${keys[@]}" base_output_directory=gs://bucket/runs | tee resumed
"$python" -c "from maxmoe.paths import as_path; as_path('gs://bucket/runs/smoke/checkpoints/6/run/metadata').write_text('')"
"$python" -m maxmoe.train "${keys[@]}" base_output_directory=gs://bucket/runs | tee mended
grep -q "step 6 is damaged" mended
"$python" -m maxmoe.train "${keys[@]}" >whole
grep -q "Resuming at step 3" resumed
diff <(grep -o "step: 5.*" resumed | sed 's/.*loss//') <(grep -o "step: 5.*" whole | sed 's/.*loss//')
echo "A run that resumed from the bucket ended as a local one did."
