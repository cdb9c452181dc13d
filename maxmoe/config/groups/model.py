"""The groups that describe a model."""

from maxmoe.config.groups.group import Group
from maxmoe.config.sections import architecture, step, tuning
from maxmoe.config.specs.from_keys import model_spec
from maxmoe.config.specs.model import ModelSpec


class Architecture(Group):
    """The keys that decide which weights a model has, and which function they compute."""

    model: architecture.ModelConfig
    heads: architecture.AttentionConfig
    rope: architecture.RopeConfig
    mlp: architecture.MlpConfig
    moe: architecture.MoeConfig
    mtp: step.PredictionConfig

    @property
    def spec(self) -> ModelSpec:
        """The model that these keys describe."""
        return model_spec(self.model, self.heads, self.rope, self.mlp, self.moe, self.mtp)

    @property
    def moe_layer_count(self) -> int:
        return len(self.spec.moe_layers)

    @property
    def expert_size(self) -> int:
        return self.moe.expert_size(self.model.base_mlp_dim)

    @property
    def expert_width(self) -> int:
        """The width of an expert's input and of its output."""
        return self.moe.expert_width(self.model.base_emb_dim)

    @property
    def expert_width_key(self) -> str:
        """The key that sets `expert_width`, for messages."""
        return "base_emb_dim" if self.moe.moe_expert_input_dim == -1 else "moe_expert_input_dim"


# A checkpoint's weights mean the same only under the same values of these keys. Prediction layers may come and go.
ARCHITECTURE_KEYS = tuple(key for key, section in Architecture.section_of_key().items() if section != "mtp")


class ModelSettings(Architecture):
    """An architecture, with the keys that say how its model is stored, split over devices and computed.

    Nothing here says which objective runs. `objective` holds the weights of the auxiliary losses, for which the routers
    keep statistics.
    """

    dispatch: step.DispatchConfig
    objective: step.ObjectiveConfig
    lora: tuning.LoraConfig
    numerics: step.NumericsConfig
    kernels: step.KernelConfig
    tiles: step.TileConfig
    splash: step.SplashConfig
    memory: step.MemoryConfig
    mesh: step.MeshConfig
    pipeline: step.PipelineConfig
    batch: step.BatchConfig
    optimizer: step.TrainableConfig
