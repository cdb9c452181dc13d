"""Moves arrays from the trainer's hosts to the sampler's, over the devices' own links."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from maxmoe.parallel.roles import Roles

_AXIS = "devices"


class Bridge:
    """A link between two sets of devices of any sizes. Each `send` on one side meets a `receive` on the other.

    An array is cut into one piece for each pair of a sender and a receiver, and one all-to-all delivers them. So no
    device holds more than its share. `jax.device_put` would need as many devices on both sides.
    """

    def __init__(self, roles: Roles) -> None:
        self._senders = Mesh(roles.training, _AXIS)
        self._receivers = Mesh(roles.sampling, _AXIS)
        self._all = Mesh([*roles.training, *roles.sampling], _AXIS)
        self._pairs = (self._senders.size, self._receivers.size)
        self._deliver = jax.jit(
            jax.shard_map(self._all_to_all, mesh=self._all, in_specs=jax.P(_AXIS), out_specs=jax.P(None, _AXIS))
        )

    def send(self, array: jax.Array, mesh: Mesh | AbstractMesh) -> None:
        """Sends an array that lies on `mesh`, which has the trainer's devices in any order."""
        pieces = _cut(array, self._pieces_shape(array.shape), NamedSharding(mesh, jax.P(mesh.axis_names)))
        in_order = jax.device_put(pieces, NamedSharding(self._senders, jax.P(_AXIS)))
        self._exchange([shard.data for shard in in_order.addressable_shards])

    def receive(self, declared: jax.ShapeDtypeStruct) -> jax.Array:
        """Gives the array that is sent, in the declared sharding. Its mesh has the sampler's devices in their order."""
        shape = self._pieces_shape(declared.shape)
        blanks = [jnp.zeros((1, *shape[1:]), declared.dtype, device=x) for x in self._receivers.local_devices]
        sharding = NamedSharding(self._receivers, jax.P(None, _AXIS))
        pieces = jax.make_array_from_single_device_arrays(shape, sharding, self._exchange(blanks))
        return jax.block_until_ready(_joined(pieces, declared.shape, declared.sharding))

    def _pieces_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*self._pairs, math.ceil(math.prod(shape) / math.prod(self._pairs)))

    def _exchange(self, local: list[jax.Array]) -> list[jax.Array]:
        """Takes each local device's [1, receivers, piece], and gives its [senders, 1, piece]."""
        shape = (self._all.size, *local[0].shape[1:])
        pieces = jax.make_array_from_single_device_arrays(shape, NamedSharding(self._all, jax.P(_AXIS)), local)
        return [shard.data for shard in jax.block_until_ready(self._deliver(pieces)).addressable_shards]

    def _all_to_all(self, pieces: jax.Array) -> jax.Array:
        senders = self._senders.size
        for_each_device = jnp.pad(pieces[0], [(senders, 0), (0, 0)])
        return jax.lax.all_to_all(for_each_device, _AXIS, 0, 0, tiled=True)[:senders, None]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _cut(array: jax.Array, shape: tuple[int, ...], sharding: NamedSharding) -> jax.Array:
    padded = jnp.pad(array.ravel(), (0, math.prod(shape) - array.size))
    return jax.lax.with_sharding_constraint(padded.reshape(shape), sharding)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _joined(pieces: jax.Array, shape: tuple[int, ...], sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(pieces.ravel()[: math.prod(shape)].reshape(shape), sharding)
