"""Estimates one device's memory at the peak of a step, by counting the arrays that are alive then.

The peak mostly comes early in the backward pass: all layers' activations are still kept, the gradients have their room,
and one turn of the loop over layers is at work. Where the compiler is free to choose, the count takes the larger
choice.
"""

import itertools
import math

from maxmoe.kernels.ops.cross_entropy import count_parts
from maxmoe.model.layers.mlp import REMAT_NAMES
from maxmoe.model.layers.moe.experts import EXPERTS_REMAT_NAMES
from maxmoe.model.layers.moe.router import ROUTING
from maxmoe.model.rounding import rounded_formats
from maxmoe.parallel.collectives import fills_whole_tiles
from maxmoe.planning.rollouts import shared_memory
from maxmoe.planning.shapes import BYTES, DeviceShapes, LayerShapes, Loop, Weight

_FLOAT32 = _INT32 = 4


def estimate_memory(shapes: DeviceShapes) -> dict[str, int]:
    """Gives the bytes of each part of a device's memory, by the name that `plan` prints."""
    trained = sum(weight.stored_bytes for weight in shapes.weights if weight.trains)
    sampler_weights, sampler_cache = shared_memory(shapes)
    lasting = {
        "weights": sum(weight.stored_bytes for weight in shapes.weights),
        "optimizer": _moments_bytes(shapes),
        "reference weights": trained * shapes.has_reference,
        "teacher's weights": shapes.workload.teacher_bytes,
        "sampler's weights": sampler_weights,
    }
    accumulates = shapes.config.batch.gradient_accumulation_steps > 1
    gradients = trained + accumulates * _FLOAT32 * sum(weight.entries for weight in shapes.weights if weight.trains)
    backward = {
        "cast weights": _cast_bytes(shapes),
        "rounded weights": _rounded_bytes(shapes),
        "transposed weights": _transposed_bytes(shapes),
        "pipeline's buffers": _pipeline_bytes(shapes),
        "kept activations": _kept_bytes(shapes),
        "one layer at work": max(_loss_bytes(shapes), *(_turn_bytes(shapes, loop) for loop in shapes.loops)),
    }
    # These two come when the backward pass has freed its arrays, so they count only as far as they need more.
    update = max(0, _update_bytes(shapes) - sum(backward.values()))
    cache = max(0, sampler_cache - gradients - sum(backward.values()) - update)
    return lasting | {"gradients": gradients} | backward | {"more for the update": update, "more for sampling": cache}


# ---- Weights


def _is_muons(shapes: DeviceShapes, weight: Weight) -> bool:
    return shapes.workload.optimizer == "muon" and weight.info.is_matrix and weight.name != "head"


def _moments_bytes_of(shapes: DeviceShapes, weight: Weight) -> int:
    config = shapes.config
    if shapes.workload.optimizer == "sgd" or not weight.trains:
        return 0
    first = weight.entries * BYTES[config.numerics.mu_dtype] if config.numerics.mu_dtype else weight.stored_bytes
    return first if _is_muons(shapes, weight) else first + weight.stored_bytes


def _moments_bytes(shapes: DeviceShapes) -> int:
    if shapes.config.memory.optimizer_memory_host_offload and not shapes.habits.ignores_host_arguments:
        return 0
    return sum(_moments_bytes_of(shapes, weight) for weight in shapes.weights)


def _update_bytes(shapes: DeviceShapes) -> int:
    """Counts the update's temporaries. It is not always in place, so the largest weight may be there twice."""

    def of_weight(weight: Weight) -> int:
        if not _is_muons(shapes, weight):
            return weight.stored_bytes + _moments_bytes_of(shapes, weight)
        # Muon's iteration holds three products of each matrix with itself. They are whole even if the matrix is split.
        squares = math.prod(weight.shape[:-2]) * min(weight.whole_shape[-2:]) ** 2
        return _FLOAT32 * (3 * squares + weight.entries)

    return max((of_weight(weight) for weight in shapes.weights if weight.trains), default=0)


def _rounded(shapes: DeviceShapes) -> list[Weight]:
    names = rounded_formats(shapes.config.numerics.qat_format, {x.name: x.whole_shape for x in shapes.weights})
    return [weight for weight in shapes.weights if weight.name in names]


def _rounded_bytes(shapes: DeviceShapes) -> int:
    return sum(weight.entries for weight in _rounded(shapes)) * shapes.item


def _cast_bytes(shapes: DeviceShapes) -> int:
    rounded = _rounded(shapes)
    is_cast = (x for x in shapes.weights if x.stack and x.travel_item == shapes.item != x.item and x not in rounded)
    return sum(weight.entries for weight in is_cast) * shapes.item * shapes.habits.casts_stacks


def _transposed_bytes(shapes: DeviceShapes) -> int:
    """Counts the transposed copies of stacks.

    Shards that end inside a tile are gathered along a new first axis, and so need no transposed stack.
    """

    def is_transposed(weight: Weight) -> bool:
        later_axes = range(2, len(weight.shape)) if weight.stack and not shapes.is_gathered_once(weight) else ()
        return any(weight.gathers[x] and fills_whole_tiles(x, len(weight.shape), weight.shape[x]) for x in later_axes)

    stacks = sum(weight.stored_bytes for weight in shapes.weights if is_transposed(weight))
    return stacks * shapes.habits.transposes_stacks


def _pipeline_bytes(shapes: DeviceShapes) -> int:
    """Counts a pipeline's buffers.

    A stage has an inbox for the rows of all stages, whose gradient takes its place. It may also gather its weights
    once. It then sums their gradients whole and in float32, before their shards need any room.
    """
    if not (pipeline := shapes.layout.pipeline):
        return 0
    inbox = pipeline.stages * shapes.tokens * shapes.stream_bytes
    weights = list(filter(shapes.is_gathered_once, shapes.weights))
    gathered = sum(x.entries * x.shards * (shapes.item + _FLOAT32 * x.trains) for x in weights)
    return inbox + gathered - sum(x.stored_bytes for x in weights if x.trains)


# ---- Activations


def _kept_bytes(shapes: DeviceShapes) -> int:
    """Counts the activations that all layers keep for the backward pass.

    Every turn of a pipeline, those of its bubble too, has room for what its largest kind of layer keeps.
    """
    plain = (loop.turns * _Layer(shapes, layer).kept_bytes() for layer, loop in shapes.passes if not loop.is_pipeline)
    piped = [(loop.turns, _Layer(shapes, layer).kept_bytes()) for layer, loop in shapes.passes if loop.is_pipeline]
    return round(sum(plain) + sum(turns for turns, _ in piped) * max((kept for _, kept in piped), default=0))


def _loss_bytes(shapes: DeviceShapes) -> int:
    config = shapes.config
    vocab_size = config.model.vocab_size
    parts = count_parts(shapes.tokens, vocab_size, shapes.layout.target.platform, config.objective.num_vocab_tiling)
    logits = -(-shapes.tokens // parts) * vocab_size * (_FLOAT32 + shapes.item)
    head = vocab_size * shapes.token_bytes
    return logits + head + _whole_gradient_bytes(shapes, "head") + 3 * shapes.tokens * shapes.token_bytes


def _whole_gradient_bytes(shapes: DeviceShapes, name: str) -> int:
    """Counts the gradient of the head or the embedding, which a device sums in float32 before scattering it."""
    by_name = {weight.name: weight for weight in shapes.weights if not weight.stack}
    weight = by_name.get(name, by_name["embedding"])
    return _FLOAT32 * weight.used_entries * weight.trains


def _turn_bytes(shapes: DeviceShapes, loop: Loop) -> int:
    """Counts what one turn of a loop needs in the backward pass.

    A turn holds a whole period of layers, such as a hybrid model's four. The compiler recomputes them all at its start,
    and moves weights a whole turn ahead or behind, so the others hold memory while one is at work.
    """
    layers = [_Layer(shapes, layer) for layer in loop.layers]
    habits = shapes.habits
    weights = sum(layer.gathered_bytes for layer in layers)
    waiting = sum(layer.waiting_bytes() for layer in layers)
    at_work = max(layer.working_bytes() - layer.waiting_bytes() for layer in layers)
    if not habits.delays_gradients:
        return weights + waiting + at_work + max(layer.largest_gradient_bytes for layer in layers)
    gradients = sum(layer.gradient_bytes for layer in layers) + _beside_the_loop_bytes(shapes)
    if not habits.gathers_ahead:  # Then a layer's gradients take the room of the weights of those that are done.
        sizes = [min(layer.gathered_bytes, layer.gradient_bytes) for layer in layers]
        gradients -= sum(sizes) - max(sizes)
    # The next turn's weights arrive at the end of this one, when its work is done.
    return weights + waiting + gradients + max(at_work, weights * habits.gathers_ahead)


def _beside_the_loop_bytes(shapes: DeviceShapes) -> int:
    """Counts the gradients of the head, the embedding and the layers after the loop, which wait for it."""
    depths = [_Layer(shapes, layer) for layer, _ in shapes.passes if layer.weights[0].stack.startswith("mtp/")]
    heads = (1 + len(depths)) * _whole_gradient_bytes(shapes, "head")
    zeros = _whole_gradient_bytes(shapes, "embedding") * shapes.habits.keeps_zeros
    # A layer that follows a loop and is in none waits as a prediction layer does, unless its tokens have travelled.
    later = itertools.dropwhile(lambda loop: loop.turns == 1, shapes.loops if shapes.expert_shards == 1 else ())
    alone = (x for loop in later if loop.turns == 1 and not loop.is_pipeline for x in loop.layers)
    waiting = depths + [_Layer(shapes, x) for x in alone if not x.weights[0].stack.startswith("mtp/")]
    return heads + zeros + sum(layer.for_gradients + sum(layer.in_mixer.values()) for layer in waiting)


class _Layer:
    """The bytes of one layer's arrays on one device."""

    def __init__(self, shapes: DeviceShapes, layer: LayerShapes) -> None:
        self.shapes = shapes
        self.layer = layer
        mlp = layer.spec.mlp.size if layer.spec.mlp else 0
        expert_size = layer.spec.experts.size if layer.spec.experts else 0
        self.pieces = layer.pieces
        # The size of one array of each kind that a layer makes.
        self.stream = layer.tokens * shapes.stream_bytes
        self.dense_hidden = layer.shared_tokens * mlp // shapes.tensor * shapes.item
        self.routed = layer.expert_rows * layer.row_bytes
        self.routed_hidden = layer.expert_rows * expert_size // shapes.tensor * shapes.item
        self.in_mixer = {name: layer.shared_tokens * size for name, size in layer.mixer.saved.items()}
        self.other_shards = layer.shared_tokens * layer.mixer.gathered * (shapes.context - 1)
        # The weights' gradients are made from the rows, the hidden activation, and the gradients of the results.
        self.projections = shapes.config.mlp.projections
        hiddens = 1 + len(self.projections)
        self.is_fused = shapes.has_fused_experts(layer)
        self.gathers = self.is_fused and not self._has_all_to_all  # The kernels then read the tokens in place of rows.
        self.rows = layer.shared_tokens * shapes.expert_shards * layer.row_bytes if self.gathers else self.routed
        self.for_gradients = (2 * self.rows + hiddens * self.routed_hidden) // self.pieces
        self.for_gradients += hiddens * self.dense_hidden
        norms = layer.spec.norms
        own_norms = 4 * bool(layer.spec.experts and layer.spec.experts.has_own_norms)
        self.of_norms = self.stream * (norms.on_mixer_output + norms.on_feed_forward_output + own_norms)

        self.gathered_bytes = sum(weight.used_entries * weight.travel_item for weight in layer.weights)
        gradients = [weight.used_entries * shapes.item * weight.trains for weight in layer.weights]
        self.gradient_bytes = sum(gradients)
        self.largest_gradient_bytes = max(gradients)

    def kept_bytes(self) -> int:
        """Counts what the layer keeps from its forward pass, under the remat policy."""
        shapes = self.shapes
        memory = shapes.config.memory
        named = self.in_mixer | {
            **dict.fromkeys(["decoder_layer_input", "out_proj"], self.stream),
            **{REMAT_NAMES[name]: self.dense_hidden for name in self.projections},
            **{EXPERTS_REMAT_NAMES[name]: self.routed_hidden for name in self.projections},
        }
        indices = 3 * _INT32 * self.layer.choices + named.pop(ROUTING, 0)
        if memory.remat_policy != "none":
            return indices + sum(named.get(name, 0) for name, place in memory.placements.items() if place == "device")
        operands = 2 * self.stream * shapes.tensor + self.dense_hidden + self.rows
        operands += self.routed_hidden * (not self.is_fused)
        operands = operands * shapes.operand_item // shapes.item
        residuals = self.layer.shared_tokens * self.layer.mixer.residuals + self._feed_forward_residuals()
        return indices + sum(named.values()) + self.other_shards + operands + self.gathered_bytes + residuals

    def _feed_forward_residuals(self) -> int:
        """Counts what autodiff keeps of further norms, the router, a shared expert's gate and the experts' biases."""
        layer = self.layer
        spec = layer.spec
        total = self.of_norms
        if spec.mlp and spec.mlp.has_output_gate:  # It keeps its input and the MLP's output in float32.
            total += 2 * layer.shared_tokens * spec.width * _FLOAT32
        if spec.experts:  # The router keeps its scores and their slopes.
            total += 2 * layer.tokens * spec.experts.count * _FLOAT32
        if spec.experts and spec.experts.settings.mlp_bias:  # Each of the three biases keeps a mask of bytes.
            total += (self.routed + 2 * self.routed_hidden) // self.shapes.item
        return total

    def waiting_bytes(self) -> int:
        """Counts what it holds while another layer of its turn is at work."""
        shapes = self.shapes
        # On a GPU an all-to-all's results have a heap of their own, where the scheduler lets them pile up.
        exchanged = 2 * self.routed // self.pieces * (shapes.habits.delays_gradients and self._has_all_to_all)
        of_mixer = sum(self.in_mixer.values()) + self.layer.shared_tokens * self.layer.mixer.waiting
        return of_mixer + self.other_shards + 2 * self.stream * (1 + shapes.tensor) + exchanged

    def working_bytes(self) -> int:
        """Counts the most that its backward pass holds at any of its moments."""
        shapes = self.shapes
        habits = shapes.habits
        routed = self.routed // self.pieces
        hidden = self.routed_hidden // self.pieces
        widest = max(hidden, self.dense_hidden)
        in_mlp = [
            # Gate, up and the activation's gradient give those. Fused experts never write the last of them out.
            self.for_gradients + max((3 - self.is_fused) * hidden, 3 * self.dense_hidden),
            # Gate and up each give a gradient of the rows, unless one kernel adds them up and no all-to-all follows.
            self.for_gradients + (2 - self.gathers) * routed,
        ]
        if habits.transposes_8_bits:
            in_mlp.append(routed + 3 * hidden + 4 * widest * _FLOAT32 // shapes.item)
        from_mixer = sum(self.in_mixer.values()) + self.other_shards + 2 * self.stream * (1 + 2 * shapes.tensor)
        from_mixer += self.of_norms
        in_mixer = self.layer.shared_tokens * self.layer.mixer.working + 4 * self.stream
        in_mixer += self.for_gradients * (habits.delays_gradients and self.pieces == 1)
        return max(from_mixer + max(in_mlp) + self._exchange_bytes() + self._expert_bytes(), in_mixer)

    @property
    def _has_all_to_all(self) -> bool:
        return self.shapes.expert_shards > 1 and not self.shapes.config.dispatch.use_ring_of_experts

    def _exchange_bytes(self) -> int:
        """Counts the tokens on the sending side of expert parallelism, or their gradient."""
        shapes = self.shapes
        layer = self.layer
        if shapes.expert_shards == 1 or not layer.spec.is_moe:
            return 0
        if not self._has_all_to_all:
            return layer.shared_tokens * shapes.expert_shards * layer.row_bytes // self.pieces
        nodes = shapes.dcn["expert"] if shapes.habits.sends_whole_buffers else 1
        return layer.choices * layer.row_bytes * (1 + 2 * (nodes - 1)) // self.pieces

    def _expert_bytes(self) -> int:
        """Counts one widened matrix of packed experts, and the float32 sums of the pieces' gradients."""
        experts = [weight for weight in self.layer.weights if weight.info.is_expert]
        packed = (x.used_entries * x.info.parameters_per_entry for x in experts if x.item == 1)
        summed = sum(weight.used_entries for weight in experts if weight.trains) * (self.pieces > 1)
        sums = summed * _FLOAT32 * (1 + self.shapes.habits.keeps_zeros)
        return max(packed, default=0) * self.shapes.item + sums
