"""Works out the engine's sizes: its texts and tokens in a step, and the pages and slots of its cache."""

import bisect
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxmoe.config.specs.model import Layer
from maxmoe.generation.inference_model import InferenceModel
from maxmoe.generation.limits import context_length
from maxmoe.io.errors import InputError
from maxmoe.kernels.paged.selection import PAGE_SIZES
from maxmoe.model.layers.mixers.cache import SLOTS_OF_A_TEXT, RecurrentState, TokenEntries
from maxmoe.parallel.process import hosts, runtime

RECURRENT = -1  # A kind of cache is named by its window, or by this.
OF_THE_MIXER = "mixer"  # The name of the one cache of a mixer that has `extend`.

# For each shard, on a CPU and on an accelerator.
_DEFAULT_TEXTS = {True: 128, False: 256}
_DEFAULT_TOKENS = {True: 512, False: 2048}
# The cache takes at most this share of the memory that the weights leave.
_MEMORY_SHARE = {True: 0.25, False: 0.5}
_FEWEST_TOKENS = 32
_SMALLEST_ACCELERATOR_STEP = 16
_ASSUMED_MEMORY = 16 << 30  # For a device whose memory is not known.
_FEWEST_PENALTIES = 1 << 14


class LayerCache(NamedTuple):
    """One thing that a layer keeps on one device."""

    layer: Layer
    name: str
    kind: int
    declared: TokenEntries | RecurrentState


@dataclass(frozen=True)
class Sizes:
    """The fixed sizes of an engine, for each shard. A shard is a set of tensor-parallel peers with its own texts."""

    shards: int
    texts: int
    steps: tuple[int, ...]  # The numbers of tokens for which the step is compiled, in order.
    page_size: int
    cache_tokens: int  # No text may be longer.
    pools: dict[int, int]  # The number of pages or slots, for each kind of cache.
    penalties: int  # The most logits that a step changes for penalties and biases.
    recent_ids: int = 0  # Each token comes with this many ids of its text, its own included, for n-gram embeddings.

    @property
    def table(self) -> int:
        """The most entries of a step's page table, in which a shared page stands once for each of its texts."""
        return 4 * self.cache_tokens // self.page_size


def layer_caches(model: InferenceModel) -> list[LayerCache]:
    caches = []
    for layer in model.layers:
        block = model.declared_block(layer)
        of_mixer = block.attention.declare_cache() if layer.spec.mixer else {}
        by_name: dict[str, Any] = of_mixer if isinstance(of_mixer, dict) else {OF_THE_MIXER: of_mixer}
        for name, declared in (by_name | (block.ngrams.declare_cache() if layer.spec.ngrams else {})).items():
            window = RECURRENT if isinstance(declared, RecurrentState) else declared.window
            caches.append(LayerCache(layer, name, layer.spec.window if window is None else window, declared))
    return caches


def choose_sizes(model: InferenceModel, texts: int = 0, longest: int = 0) -> Sizes:
    """Gives the sizes that the config asks for, or else those that suit the hardware.

    A text of `longest` tokens always fits. With `texts`, the defaults suit a batch of so many such texts.
    """
    config = model.config
    settings = config.sampling
    is_host = model.layout.target.is_host
    peers = model.layout.size(["tensor"])
    page_size = PAGE_SIZES[model.layout.target.platform]

    def for_a_shard(*choices: int) -> int:
        return math.ceil(next((count for count in choices if count > 0), 0) / model.shards)

    most_tokens = _DEFAULT_TOKENS[is_host]
    if texts and is_host:  # Each size of step must be compiled, and a small batch gains little from the larger ones.
        most_tokens = min(most_tokens, max(_FEWEST_TOKENS, 4 * for_a_shard(texts)))
    most_tokens = for_a_shard(settings.max_num_batched_tokens) or max(
        most_tokens, for_a_shard(settings.max_num_seqs, texts)
    )
    most_tokens = math.ceil(most_tokens / peers) * peers
    most_texts = min(for_a_shard(settings.max_num_seqs, texts) or _DEFAULT_TEXTS[is_host], most_tokens)
    smallest = peers if is_host else math.lcm(peers, _SMALLEST_ACCELERATOR_STEP)
    # Each size compiles, and the padding of a few tokens costs little.
    doubled = (smallest << power for power in range(most_tokens.bit_length()) if power not in (1, 3) or not is_host)
    steps = (*(size for size in doubled if size < most_tokens), most_tokens)

    page_bytes: dict[int, int] = {}
    for *_, kind, declared in layer_caches(model):
        page_bytes[kind] = page_bytes.get(kind, 0) + _bytes_of(declared, page_size, config.numerics.dtype)
    budget = _memory_budget(model)

    def pools(pages: int) -> dict[int, int]:
        return {
            kind: pool_size(kind, pages, most_texts, most_tokens, page_size, budget // page_bytes[kind])
            for kind in page_bytes
        }

    def bytes_of(pages: int) -> int:
        return sum(count * page_bytes[kind] for kind, count in pools(pages).items())

    if settings.max_cache_tokens > 0:
        pages = math.ceil(for_a_shard(settings.max_cache_tokens) / page_size)
    else:
        wanted = most_texts * math.ceil(config.batch.max_target_length / page_size)
        wanted = wanted if texts else max(wanted, math.ceil((context_length(config) + 1) / page_size))
        pages = bisect.bisect_right(range(1, wanted + 1), budget, key=bytes_of)
    pages = max(pages, math.ceil(longest / page_size), 1)
    if bytes_of(pages) > budget / _MEMORY_SHARE[is_host]:  # Linux would grant it, and kill the process as it fills.
        raise InputError(
            f"Out of memory: a cache for {pages * page_size:,} tokens needs {bytes_of(pages) / 2**30:,.1f} GiB on each "
            "device. Lower max_new_tokens or max_cache_tokens."
        )
    penalties = max(config.model.vocab_size, _FEWEST_PENALTIES)
    recent_ids = config.spec.longest_ngram
    return Sizes(model.shards, most_texts, steps, page_size, pages * page_size, pools(pages), penalties, recent_ids)


def pool_size(kind: int, pages: int, texts: int, step_tokens: int, page_size: int, affordable: int) -> int:
    """Gives the pages or slots of one kind, in a cache of `pages` pages. The memory would hold `affordable` of them."""
    if kind == RECURRENT:  # States get at most half of the memory.
        return max(min(SLOTS_OF_A_TEXT * texts, affordable // 2), SLOTS_OF_A_TEXT)
    if not kind:
        return pages
    # A window's pool has twice what its texts use at once, so that finished texts stay in it for a while.
    return min(pages, 2 * (texts * (kind // page_size + 2) + math.ceil(step_tokens / page_size)))


def _bytes_of(declared: TokenEntries | RecurrentState, page_size: int, dtype: str) -> int:
    """Counts the bytes of one page or slot."""
    if isinstance(declared, TokenEntries):
        return declared.heads * declared.rows(page_size) * declared.width * jnp.dtype(dtype).itemsize
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(declared.shapes))


def device_bytes(arrays: Any) -> int:
    """Counts one device's share of a tree of arrays."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def _memory_budget(model: InferenceModel) -> int:
    """Gives the bytes that the cache may take on each device. All hosts get the same answer."""
    target = model.layout.target
    if target.is_host:
        capacity = (runtime.host_memory_bytes() or _ASSUMED_MEMORY) // len(model.layout.mesh.local_devices)
    else:
        capacity = target.memory_bytes or _ASSUMED_MEMORY
    held = device_bytes(model.weights.arrays)
    budget = int(_MEMORY_SHARE[target.is_host] * max(capacity - held, capacity // 16))
    return -int(hosts.largest_of_hosts(np.array([-budget], np.int64))[0])
