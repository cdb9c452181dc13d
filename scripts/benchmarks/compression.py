"""The figures of compression. Run it as python -m scripts.benchmarks.compression, with the checkout on PYTHONPATH.

`pruning` and `gguf` run in the folder that docs/take_it_home.md has filled.
"""

import argparse
import json
import math
import os
import tempfile
from pathlib import Path

import numpy as np

import maxmoe
from maxmoe.checkpoint.provenance import as_trained
from maxmoe.checkpoint.weights import find_weights
from maxmoe.commands import cli
from maxmoe.config.schema import Config
from maxmoe.data.samples import first_batches, open_data
from maxmoe.model.layer_by_layer import LayerByLayer
from maxmoe.model.sources.adapters import as_computed
from maxmoe.pruning.pruned import Pruned
from maxmoe.pruning.scores import Scores, best_experts
from scripts.check_gguf import ask


def held_out_loss(*words: str) -> float:
    with tempfile.NamedTemporaryFile() as report:
        assert cli.run(["evaluate", *words, f"report_file={report.name}", "enable_report=false"]) == 0
        return json.loads(Path(report.name).read_text())["loss"]


def pruning() -> None:
    """Sets REAP's choice beside that by load, on the same tokens, and beside random ones."""
    report = json.loads(Path("scores.json").read_text())
    config = as_trained(maxmoe.load_config("runs/tuned/config.yml"))
    source = as_computed(find_weights(config), config)
    whole = config.with_values(enable_lora=False)
    batches = first_batches(open_data(config, 2, is_training=False), 2, config.prune_tokens)
    tokens = np.array(report["tokens"])
    count = len(report["kept"][0])
    print(f"Whole {report['loss_before']:.4f}, by REAP {report['loss_after']:.4f}")
    at_random = {f"at random, seed {seed}": np.random.default_rng(seed).random(tokens.shape) for seed in range(2)}
    for name, scores in ({"by load": tokens} | at_random).items():
        kept = best_experts(Scores(scores, np.ones_like(tokens)), count, groups=1)
        model = LayerByLayer(whole.with_values(num_experts=count), Pruned(source, whole, kept))
        print(f"Pruned {name}: {model.loss(batches, model.run(batches, name).streams):.4f}", flush=True)


def loss_in_llama_cpp(build: str, file: str, config: Config) -> float:
    """Scores the ids and the tokens that `evaluate` would."""
    documents = [
        {"inputs": inputs[part].tolist(), "targets": targets[part].tolist(), "mask": mask[part].astype(int).tolist()}
        for batch in first_batches(open_data(config, 1, is_training=False), 1, tokens=1 << 20)
        for inputs, targets, mask, ids in zip(
            batch.inputs, batch.targets, batch.in_loss, batch.segment_ids, strict=True
        )
        for part in (ids == number for number in range(1, ids.max() + 1))
    ]
    return ask(build, {"documents": documents}, file)["loss"]


def in_llama_cpp(build: str, text: Path) -> None:
    """Scores the guide's file, and the published Granite on the start of a text."""
    distilled = maxmoe.load_config("runs/distilled/config.yml")
    print(f"brief.gguf: {loss_in_llama_cpp(build, 'brief.gguf', distilled):.4f}", flush=True)
    Path("scored.txt").write_text(text.read_text()[:12_000])
    keys = {"hf_model_path": maxmoe.load_config("brief.yml").hf_model_path, "max_target_length": 256}
    keys |= {"dataset_type": "grain", "grain_eval_files": "scored.txt", "eval_interval": 1, "per_device_batch_size": 2}
    words = ["base.yml", *(f"{key}={value}" for key, value in keys.items())]
    ours = math.exp(held_out_loss(*words, "dtype=float32"))
    for kind in ("bf16", "q8_0"):
        assert cli.run(["export", *words[:2], "export_format=gguf", f"gguf_type={kind}", "export_path=whole.gguf"]) == 0
        theirs = math.exp(loss_in_llama_cpp(build, "whole.gguf", maxmoe.load_config(**keys)))
        print(f"Perplexity: ours {ours:.4f}, llama.cpp's in {kind} {theirs:.4f}, {theirs / ours - 1:+.2%}", flush=True)
    os.remove("whole.gguf")


def through_a_rounding() -> None:
    """Scores the quickstart in 4 bits: plainly rounded, trained with qat_format, and distilled into it afterwards."""
    through = ["qat_format=w4a16"]
    distilled = [*through, "load_parameters_path=runs/plain/checkpoints/320", "teacher_overrides.qat_format="]
    distilled += ["distill_alpha=1", "routed_bias_update_rate=0", "adam_weight_decay=0", "learning_rate=1e-4"]
    losses = {}
    for name, keys in {"plain": [], "through": through, "distilled": [*distilled, "steps=100"]}.items():
        assert cli.run(["train", "quickstart.yml", f"run_name={name}", "sample_after_training=false", *keys]) == 0
        losses[name] = held_out_loss(f"runs/{name}/config.yml", "moe_quant=w4a16", "eval_steps=-1")
    exact = held_out_loss("runs/plain/config.yml", "moe_quant=bf16", "eval_steps=-1")
    print(f"Unrounded: {exact:.4f}")
    for name, loss in losses.items():
        print(f"In 4 bits, {name}: {loss:.4f} ({loss - exact:+.4f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["pruning", "gguf", "qat"])
    parser.add_argument("--llama-cpp", help="For gguf, the folder of scripts/build_llama_cpp.sh.")
    parser.add_argument("--text", type=Path, help="For gguf, a text to score.")
    options = parser.parse_args()
    {"pruning": pruning, "gguf": lambda: in_llama_cpp(options.llama_cpp, options.text), "qat": through_a_rounding}[
        options.case
    ]()
