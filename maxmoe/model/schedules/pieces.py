"""An expert layer that works through a long row in pieces, so that only one piece's rows exist at a time."""

import jax
import jax.numpy as jnp

from maxmoe.model.block import Block, LayerStats, Mixed
from maxmoe.model.layers.moe.router import TopK
from maxmoe.model.layers.residual import Carried
from maxmoe.model.layers.weights import gathered, values, with_values
from maxmoe.model.schedules.remat import rematerialized


def in_pieces(block: Block, mixed: Mixed) -> tuple[Carried, LayerStats]:
    """Runs the stages after `mix` on one piece of each row after another. The router has seen whole rows."""
    pending, normed, top_k, stats, routed_BLD = mixed
    assert normed is not None and top_k is not None and stats.router is not None
    routed = stats.router
    count = block.context.dispatch.num_moe_token_chunks
    rows, length, _ = normed.shape
    # Pieces share one gather of the experts, unless a recipe gathers them in 8 bits.
    block = gathered(block, block.context.dtype, with_experts=not block.context.recipe)
    arrays = values(block)
    floats = {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    used = {name: x for name, x in floats.items() if name.startswith(("experts/", "mlp/", "shared_gate", "latent_up"))}
    fixed = jax.lax.stop_gradient(used)
    precise = jax.tree.map(lambda x: x.astype(jnp.float32), used)

    def cut(x_BLC: jax.Array, padding: int = 0) -> jax.Array:
        padded = jnp.pad(x_BLC, [(0, 0), (0, -length % count), (0, 0)], constant_values=padding)
        return padded.reshape(rows, count, -1, x_BLC.shape[2]).swapaxes(0, 1)

    def one_piece(dropped: jax.Array, piece: Mixed) -> tuple[jax.Array, Carried]:
        precise_block = with_values(block, arrays | jax.tree.map(with_gradient_to, fixed, precise))
        dispatched, after = precise_block.dispatch(
            piece._replace(stats=LayerStats({}, routed._replace(dropped=dropped)))
        )
        assert after.router is not None
        return after.router.dropped, precise_block.combine(precise_block.compute(dispatched))

    choices = TopK(cut(top_k.experts, len(routed.counts_E)), cut(top_k.weights))
    pieces = Mixed(jax.tree.map(cut, pending), cut(normed), choices, LayerStats({}), jax.tree.map(cut, routed_BLD))
    # Without a remat of its own, the backward pass would make every piece's rows before it used any.
    body = rematerialized(one_piece, block.context.memory, in_loop=True)
    dropped, outputs = jax.lax.scan(body, routed.dropped, pieces)
    output = jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3)[:, :length], outputs)
    return output, stats._replace(router=routed._replace(dropped=dropped))


@jax.custom_jvp
def with_gradient_to(weight: jax.Array, precise: jax.Array) -> jax.Array:
    """Gives `weight`, whose gradient the loop then adds up in the type of `precise`. That copy is never made."""
    return weight


with_gradient_to.defjvps(None, lambda tangent, weight, *_: tangent.astype(weight.dtype))
