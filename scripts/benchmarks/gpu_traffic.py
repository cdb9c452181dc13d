"""The bytes that one layer of experts reads and writes on an H100, counted in the compiled program. It needs no card.

Run it as `python -m scripts.benchmarks.gpu_traffic`, with JAX's CUDA plugin installed.
"""

import argparse
import re
from collections import Counter

import jax

import maxmoe
from maxmoe.kernels.gmm.api import Matmul, multiply
from maxmoe.kernels.gmm.fused_experts import FusedMlp, Work
from maxmoe.kernels.gmm.fusion import Fusing
from maxmoe.kernels.gmm.selection import choose_backends
from maxmoe.kernels.ops.routing import Permutation, route, unroute
from maxmoe.kernels.passes.xla import Passes
from maxmoe.kernels.quant.recipes import choose_recipe
from maxmoe.parallel.hardware import parse_topology
from maxmoe.parallel.target import Target
from maxmoe.planning.compiling.program import INSTRUCTION, array_bytes
from maxmoe.planning.compiling.topology import absent_devices

TOKENS, WIDTH, HIDDEN_SIZE, EXPERTS, TOP_K = 32768, 2048, 768, 128, 8  # These are Qwen3-30B's sizes.
ROWS = TOKENS * TOP_K
IN_BFLOAT16 = ("fused", "unfused")
MOVE_NOTHING = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")


def compiled_layer(case: str, node: str = "h100-80gb-8") -> str:
    """Compiles both passes of the experts, with the recomputation of the default `remat_policy`."""
    device = absent_devices(parse_topology(node), 1)[0]
    quantization = case if case not in IN_BFLOAT16 else ""
    config = maxmoe.load_config(model_name="qwen3-30b-a3b", quantization=quantization)
    backend = choose_backends(config.kernels, config.tiles, quantization, Target.of(device)).wi
    matmul = Matmul(backend, choose_recipe(config.numerics))
    passes = Passes()

    def both_passes(dout: jax.Array, order: Permutation, sizes: jax.Array, *inputs: jax.Array) -> object:
        @jax.checkpoint
        def layer(tokens: jax.Array, weights: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
            if case == "fused" and isinstance(backend, Fusing):
                return FusedMlp(backend, config.mlp)(Work(tokens, weights[:, 0], [gate, up], down, sizes, order))
            rows = route(passes, tokens, order)
            hidden = passes.activate(config.mlp, [multiply(matmul, rows, x, sizes) for x in (gate, up)], weights)
            return unroute(passes, multiply(matmul, hidden, down, sizes), order)

        out, pull_back = jax.vjp(layer, *inputs)
        out, dout = jax.lax.optimization_barrier((out, dout))  # In a model, other layers lie between the passes.
        return out, pull_back(dout)

    array = jax.ShapeDtypeStruct
    tokens = array((TOKENS, WIDTH), "bfloat16")
    order = Permutation(array((ROWS,), "int32"), array((TOKENS, TOP_K), "int32"))
    gate = array((EXPERTS, WIDTH, HIDDEN_SIZE), "bfloat16")
    down = array((EXPERTS, HIDDEN_SIZE, WIDTH), "bfloat16")
    operands = tokens, order, array((EXPERTS,), "int32"), tokens, array((ROWS, 1), "float32"), gate, gate, down
    with jax.sharding.use_abstract_mesh(jax.sharding.Mesh([device], "cards").abstract_mesh):
        lowered = jax.jit(both_passes, in_shardings=jax.sharding.make_single_device_sharding(device)).lower(*operands)
    return lowered.compile().as_text() or ""


def traffic(program: str) -> Counter[str]:
    """Adds up each kernel's operands and results, once each, for the products and for the passes between them."""
    sizes: dict[str, int] = {}
    totals: Counter[str] = Counter()
    for found in INSTRUCTION.finditer(program[program.index("\nENTRY") :]):
        sizes[found["name"]] = sum(array_bytes(found["type"]))
        if found["operation"] not in MOVE_NOTHING:
            operands = set(re.findall(r"%([\w.-]+)", found["rest"].partition(")")[0]))
            kind = "products" if found["operation"] == "custom-call" else "passes"
            totals[kind] += sizes[found["name"]] + sum(sizes[name] for name in operands)
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = [*IN_BFLOAT16, "fp8_full", "fp8_block"]
    parser.add_argument("cases", nargs="*", default=cases, help="fused, unfused, or a value of quantization")
    for case in parser.parse_args().cases:
        totals = traffic(compiled_layer(case))
        print(f"{case}: " + ", ".join(f"{kind} {totals[kind] / 1e9:.1f} GB" for kind in sorted(totals)))


if __name__ == "__main__":
    main()
