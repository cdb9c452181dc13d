"""Has llama.cpp judge the GGUF export, on a tiny model of each family and on each kind of tokenizer.

Usage: python -m scripts.check_gguf BUILD_FOLDER [NAME ...], with a folder from scripts/build_llama_cpp.sh.
It records each file that passes in tests/fixtures/llama_cpp.json, against which the tests hold later exports.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from maxmoe.checkpoint.weights import load_weights
from maxmoe.data.tokenization.tokenizers import load_tokenizer
from maxmoe.model.declaring import declare_model
from maxmoe.parallel.mesh import build_mesh
from maxmoe.parallel.process import runtime
from tests.gguf import cases

PEER = Path(__file__).with_name("peer_llama_cpp.py").absolute()
PROMPT = 140  # This is past every window and top-k, and past DeepSeek-V4's longest run of compressed tokens.
NEW_TOKENS = 20
TOLERANCE = 5e-3  # llama.cpp takes GELU from a table of float16.


def ask(folder: str, request: dict, file: str = "model.gguf") -> dict:
    command = [sys.executable, str(PEER), folder, file]
    quiet = os.environ | {"GGML_NO_BACKTRACE": "1"}
    done = subprocess.run(
        command, env=quiet, input=json.dumps(request), capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise RuntimeError("\n".join(done.stderr.splitlines()[-4:]))
    return json.loads(done.stdout)


def check_model(folder: str, name: str) -> tuple[bool, str]:
    config = cases.model_config(name)
    cases.write(config)
    prompt = np.random.default_rng(0).integers(config.vocab_size, size=PROMPT).tolist()
    theirs = ask(folder, {"prompt": prompt, "count": NEW_TOKENS})
    declared = declare_model(config, build_mesh(config.mesh, runtime.devices(config.run)))
    logits = load_weights(declared, config, cases.Drawn(config)).logits([prompt + theirs["ids"][:-1]])[0, PROMPT - 1 :]
    error = np.abs(np.asarray(logits) - theirs["logits"]).max()
    is_same = logits.argmax(axis=1).tolist() == theirs["ids"]
    return (
        is_same and error < TOLERANCE,
        f"{'the same' if is_same else 'another'} greedy text, logits within {error:.0e}",
    )


def check_tokenizer(folder: str, name: str) -> tuple[bool, str]:
    config = cases.tokenizer_config(name)
    cases.write(config)
    tokenizer = load_tokenizer(config)
    ours = [list(map(int, tokenizer.encode_with_specials(text))) for text in cases.TEXTS]
    theirs = ask(folder, {"texts": cases.TEXTS})["ids"]
    others = [f"\n{a}\n{b}" for a, b in zip(ours, theirs, strict=True) if a != b]
    return not others, f"other ids: {others[0]}" if others else "the same ids"


def main(folder: str, *names: str) -> int:
    checks = dict.fromkeys(cases.MODELS, check_model) | {f"{x} tokenizer": check_tokenizer for x in cases.TOKENIZERS}
    record = json.loads(cases.RECORD.read_text()) if names else {}
    build = str(Path(folder).absolute())
    for name in names or checks:
        with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
            try:
                has_passed, outcome = checks[name](build, name.removesuffix(" tokenizer"))
            except (RuntimeError, ValueError) as error:
                has_passed, outcome = False, str(error)
            print(f"{name}: {outcome}" if has_passed else f"{name} FAILED: {outcome}", flush=True)
            record.pop(name, None)
            record |= {name: cases.summary_of("model.gguf")} if has_passed else {}
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(record.items()))
        cases.RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return int(record.keys() != checks.keys())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
