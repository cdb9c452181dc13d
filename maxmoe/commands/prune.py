"""`prune`: scores the experts on the run's data, and exports the model with only the best of each layer."""

import logging
import math
import os
from typing import Any

from maxmoe.checkpoint.weights import log_origin
from maxmoe.commands.export import check_export, weights_to_export, write_export
from maxmoe.config.checks.unused_keys import refuse_unread_data
from maxmoe.config.schema import Config
from maxmoe.data.batch import Batch
from maxmoe.data.samples import first_batches, open_data
from maxmoe.io.errors import InputError, check_writable
from maxmoe.io.paths import as_path
from maxmoe.model.layer_by_layer import LayerByLayer
from maxmoe.model.sources.adapters import as_computed, merged
from maxmoe.parallel.process import runtime
from maxmoe.planning.report import write_report
from maxmoe.pruning.pruned import Pruned
from maxmoe.pruning.scores import best_experts, score_experts

logger = logging.getLogger(__name__)


def prune(config: Config) -> int:
    """Runs the command on one device, and gives the exit code. All that can refuse it comes before the scoring."""
    count = config.pruning.prune_to_experts
    if not 0 < count < config.moe.num_experts:
        raise InputError(f"prune needs prune_to_experts, a number below the model's {config.moe.num_experts} experts.")
    if config.hub.export_format == "peft":
        raise InputError("export_format=peft holds adapters, and pruning changes the model beneath them.")
    check_writable("report_file", config.compiling.report_file)
    refuse_unread_data(config)
    runtime.devices(config.run)
    config, source = weights_to_export(config, own_keys=("grain_train_files", "hf_train_files"))
    whole = config.with_values(enable_lora=False, mtp_num_layers=0)
    smaller = whole.with_values(num_experts=count)
    check_export(smaller)
    if config.mtp.mtp_num_layers:
        logger.info("The prediction layers are left out, since their experts get no scores.")
    scoring, held_out = _read_data(config)
    log_origin(source, config)

    computed = as_computed(source, config)
    model = LayerByLayer(whole, computed)
    scores = score_experts(model, scoring)
    kept_LK = best_experts(scores, count, groups=max(config.moe.n_routing_groups, 1))
    if idle := int((scores.tokens_LE == 0).sum()):
        logger.info("No token chose %d of all layers' %d experts, so those go first.", idle, scores.tokens_LE.size)
    batches = held_out or scoring
    before = _loss(model, batches, "The whole model's loss")
    after = _loss(LayerByLayer(smaller, Pruned(computed, whole, kept_LK)), batches, "The pruned model's loss")
    kind = "Held-out loss" if held_out else "Loss on the scored data, since none is held out"
    logger.info("%s: %.4f with %d experts, and %.4f with %d", kind, before, config.moe.num_experts, after, count)
    write_export(smaller, Pruned(merged(source, config), whole, kept_LK))

    layers = [layer.number for layer in config.spec.moe_layers]
    report: dict[str, Any] = {"loss_before": before, "loss_after": after, "is_held_out": bool(held_out)}
    report |= {"moe_layers": layers, "kept": kept_LK.tolist()}
    report |= {"scores": scores.saliency_LE.tolist(), "tokens": scores.tokens_LE.tolist()}
    write_report(name := config.compiling.report_file, report)
    if config.reporting.enable_report:
        from maxmoe.pruning import plot  # It is slow to import.

        path = as_path(f"{os.path.splitext(name)[0]}.pruning.png" if name else f"{config.directory}/pruning.png")
        plot.draw(scores, kept_LK, layers, f"{count} of {config.moe.num_experts} experts kept", path)
        logger.info("Drew %s", path)
    return 0


def _read_data(config: Config) -> tuple[list[Batch], list[Batch]]:
    """Gives the batches on which experts are scored, and the held-out ones if the config names any."""
    data = config.data
    rows = math.ceil(config.batch.per_device_batch_size)
    tokens = config.pruning.prune_tokens
    dataset = open_data(config, rows, is_training=True)
    scoring = first_batches(dataset, rows, tokens)
    scored = sum(int((batch.segment_ids != 0).sum()) for batch in scoring)
    logger.info("Scoring the experts on %s tokens of %s", f"{scored:,}", dataset.describe())
    named = {"grain": data.grain_eval_files, "hf": data.hf_eval_files or data.hf_eval_split}
    if not named.get(data.dataset_type, True):
        return scoring, []
    held_out = first_batches(open_data(config, rows, is_training=False), rows, tokens)
    return scoring, held_out[: None if config.evaluation.eval_steps == -1 else config.evaluation.eval_steps]


def _loss(model: LayerByLayer, batches: list[Batch], what: str) -> float:
    return model.loss(batches, model.run(batches, what).streams)
