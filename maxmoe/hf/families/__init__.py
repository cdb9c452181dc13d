"""transformers' model families, one in each module: their settings both ways, their tensors' names and their quirks.

Nothing here imports JAX, and no code outside this package asks for a family by its name.
"""

from maxmoe.hf.families.deepseek_v2 import DeepSeekV2
from maxmoe.hf.families.deepseek_v3 import DeepSeekV3
from maxmoe.hf.families.deepseek_v4 import DeepSeekV4
from maxmoe.hf.families.deepseek_v32 import DeepSeekV32, GlmMoeDsa
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.gemma4 import Gemma4, Gemma4Text
from maxmoe.hf.families.glm4_moe import Glm4Moe
from maxmoe.hf.families.glm4_moe_lite import Glm4MoeLite
from maxmoe.hf.families.gpt_oss import GptOss
from maxmoe.hf.families.granitemoe import GraniteMoe
from maxmoe.hf.families.granitemoehybrid import GraniteMoeHybrid
from maxmoe.hf.families.kimi_k25 import KimiK25
from maxmoe.hf.families.kimi_linear import KimiLinear
from maxmoe.hf.families.llama import Llama
from maxmoe.hf.families.minimax_m2 import MiniMaxM2
from maxmoe.hf.families.mistral import Mistral
from maxmoe.hf.families.mixtral import Mixtral
from maxmoe.hf.families.nemotron_h import NemotronH
from maxmoe.hf.families.olmoe import Olmoe
from maxmoe.hf.families.qwen2 import Qwen2
from maxmoe.hf.families.qwen2_moe import Qwen2Moe
from maxmoe.hf.families.qwen3 import Qwen3
from maxmoe.hf.families.qwen3_5_moe import Qwen35Moe, Qwen35MoeText
from maxmoe.hf.families.qwen3_moe import Qwen3Moe
from maxmoe.hf.families.qwen3_next import Qwen3Next
from maxmoe.hf.families.qwen4_moe import Qwen4Moe, Qwen4MoeText
from maxmoe.io.errors import InputError

__all__ = ["FAMILIES", "Family", "family_of", "register"]

# By model_type. A model of one's own is exported as the first of these that can express it.
_KINDS: tuple[type[Family], ...] = (
    *(Llama, Mistral, Qwen2, Qwen3, Mixtral, Qwen3Moe, GptOss, DeepSeekV3, DeepSeekV2),
    *(Qwen2Moe, GraniteMoe, Olmoe, Glm4Moe, Glm4MoeLite, MiniMaxM2, Qwen3Next, Qwen35MoeText, Qwen35Moe),
    *(GraniteMoeHybrid, NemotronH, KimiLinear, Gemma4Text, Gemma4, KimiK25),
    *(DeepSeekV32, GlmMoeDsa, DeepSeekV4, Qwen4MoeText, Qwen4Moe),
)
FAMILIES = {kind.model_type: kind() for kind in _KINDS}


def register(kind: type[Family]) -> type[Family]:
    """Adds a family that is defined outside this package. It serves as a class decorator."""
    FAMILIES[kind.model_type] = kind()
    return kind


def family_of(model_type: str | None) -> Family:
    """Finds the family that a config.json names."""
    known = {name: family for family in FAMILIES.values() for name in (family.model_type, *family.other_model_types)}
    if model_type not in known:
        raise InputError(f"model_type={model_type} is not supported. These are: {', '.join(known)}.")
    return known[model_type]
