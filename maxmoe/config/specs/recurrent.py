"""The specs of recurrent mixers, which keep a state of one size however long the text is."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from maxmoe.config.parsing.conditions import Conflict
from maxmoe.config.sections.architecture import AttentionConfig
from maxmoe.config.specs.mixers import MixerSpec


class RecurrenceShape(NamedTuple):
    """The sizes and the kind of one layer's recurrence, by which its kernel is chosen and checked."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    corrects: bool  # Whether a write corrects what the state holds for its key, which is the delta rule.
    decays_by_row: bool  # Whether each row of a state has a decay of its own.


@dataclass(frozen=True)
class RecurrentSpec(MixerSpec):
    """What every recurrent mixer has. Runs of heads of values share a head of queries and keys."""

    corrects: ClassVar[bool] = True
    decays_by_row: ClassVar[bool] = False
    key_of: ClassVar[dict[str, str]]  # The key that gives each field.

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # The number of tokens that its convolution sees.
    has_convolution_bias: bool = False

    @classmethod
    def read_keys(cls, keys: AttentionConfig, layer: int) -> dict[str, Any]:
        return {field: getattr(keys, key) for field, key in cls.key_of.items()}

    def conflicts(self) -> Iterator[Conflict]:
        if self.value_heads % self.key_heads:
            yield (self.key_of["value_heads"], self.key_of["key_heads"]), "the first must be a multiple of the second."

    @property
    def shape(self) -> RecurrenceShape:
        sizes = (self.key_heads, self.value_heads, self.key_size, self.value_size)
        return RecurrenceShape(*sizes, self.corrects, self.decays_by_row)


@dataclass(frozen=True)
class DeltaNetSpec(RecurrentSpec):
    """Gated DeltaNet: the delta rule, with one decay for each head."""

    implementation = "maxmoe.model.layers.mixers.gated_delta_net:GatedDeltaNet"
    key_of: ClassVar = {
        "key_heads": "gdn_num_key_heads",
        "value_heads": "gdn_num_value_heads",
        "key_size": "gdn_key_head_dim",
        "value_size": "gdn_value_head_dim",
        "taps": "gdn_conv_kernel_dim",
        "gate_activation": "gdn_output_gate_activation",
    }

    gate_activation: str = "silu"


@dataclass(frozen=True)
class KimiDeltaSpec(RecurrentSpec):
    """Kimi's delta attention (KDA): the delta rule, with a decay for each element of a key."""

    implementation = "maxmoe.model.layers.mixers.kimi_delta:KimiDeltaAttention"
    decays_by_row = True
    key_of: ClassVar = {
        "key_heads": "kda_num_heads",
        "value_heads": "kda_num_heads",
        "key_size": "kda_head_dim",
        "value_size": "kda_head_dim",
        "taps": "kda_conv_kernel_dim",
    }


@dataclass(frozen=True)
class MambaSpec(RecurrentSpec):
    """Mamba-2. Its groups are the heads of keys, and its C, B and x are the queries, keys and values."""

    implementation = "maxmoe.model.layers.mixers.mamba:Mamba2"
    corrects = False
    key_of: ClassVar = {
        "key_heads": "mamba_num_groups",
        "value_heads": "mamba_num_heads",
        "key_size": "mamba_state_dim",
        "value_size": "mamba_head_dim",
        "taps": "mamba_conv_kernel_dim",
        "has_convolution_bias": "mamba_conv_bias",
    }
