import pytest

import maxmoe
from maxmoe.model.declaring import declare_shapes
from maxmoe.planning.size import measure
from tests.support import SMALL, small_steps


def size_of(**keys):
    config = maxmoe.load_config(**keys)
    return measure(declare_shapes(config), config.max_target_length)


# In billions, as their makers give them, to within the last digit.
PUBLISHED = {
    "deepseek3-671b": (671, 1),
    "deepseek3-671b-2dfsdp": (671, 1),
    "deepseek3.2-671b": (672, 1),  # Its name has V3's size, without the 0.85B of its indexers.
    "deepseek4-284b": (284, 1),
    "deepseek4-1600b": (1600, 100),  # Published as 1.6T.
    "glm5-744b": (744, 1),
    "qwen3.8-flash-next": (125 + 51, 2),  # The model and its n-gram embeddings, each rounded to billions.
    "deepseek2-16b": (15.7, 0.1),
    "kimi-k2-1t": (1026, 1),
    "mixtral-8x7b": (46.7, 0.1),
    "mixtral-8x22b": (141, 1),
    "qwen3-30b-a3b": (30.5, 0.1),
    "qwen3-235b-a22b": (235, 1),
    "gpt-oss-20b": (20.91, 0.01),
    "gpt-oss-120b": (116.83, 0.01),
    "granite-3.0-1b-a400m": (1.3, 0.1),
    "granite-3.1-1b-a400m": (1.3, 0.1),
    "granite-3.1-3b-a800m": (3.3, 0.1),
    "olmoe-1b-7b": (6.9, 0.1),
    "qwen1.5-moe-a2.7b": (14.3, 0.1),
    "qwen2-57b-a14b": (57, 1),
    # Their makers count the prediction layer, and neither the embedding nor the head.
    "glm4.5-air-106b": (106, 2),
    "glm4.5-355b": (355, 5),
    "glm4.7-flash-30b": (30, 1),
    "minimax-m2-230b": (230, 10),
    "qwen3-next-80b-a3b": (80, 1),
    "qwen3.5-35b-a3b": (35, 1),
    "qwen3.5-122b-a10b": (122, 1),
    "qwen3.5-397b-a17b": (397, 2),  # With its vision tower.
    "gemma4-26b": (25.2, 0.1),
    "nemotron3-nano-30b-a3b": (31.6, 0.1),
    "nemotron3-super-120b-a12b": (120.6, 0.2),
    "granite-4.0-h-tiny": (7, 1),
    "granite-4.0-h-small": (32, 1),
    "kimi-linear-48b-a3b": (49, 1),  # Its name's 48 leaves out the embedding and the head.
}


@pytest.mark.parametrize("preset", PUBLISHED)
def test_a_preset_has_its_published_size(preset):
    billions, digit = PUBLISHED[preset]
    assert size_of(model_name=preset).total_params / 1e9 == pytest.approx(billions, abs=digit / 2)


def test_active_parameters_are_as_published():
    assert [size_of(model_name=name).active_params // 10**9 for name in ("deepseek3-671b", "qwen3-235b-a22b")] == [
        37,
        22,
    ]


def test_flops_count_active_experts_and_causal_attention():
    projections = 16 * 8 + 8 * 4 * 10 + 16 * (8 + 4) + 8 * 4 * (6 + 7) + 4 * 7 * 16
    scores_and_values = 4 * (10 + 7) * 16 // 2
    dense, moe, head = 3 * 16 * 24, 16 * 8 + (2 + 1) * 3 * 16 * 8, 16 * 264
    assert size_of(**SMALL).flops_per_token == 6 * (3 * (projections + scores_and_values) + dense + 2 * moe + head)


def test_a_frozen_matrix_costs_no_product_for_its_gradient():
    saved = size_of(**SMALL).flops_per_token - size_of(**SMALL, trainable_parameters_mask="[^(?!head)]").flops_per_token
    assert saved == 2 * 16 * 264


def test_packed_experts_and_a_pipelines_empty_slots_leave_the_count_as_it_is():
    lora = {"model_name": "mixtral-8x7b", "enable_lora": True, "lora_rank": 4}
    assert size_of(**lora, lora_weight_qtype="w4a16") == size_of(**lora)
    steps = small_steps(cpu_devices=2, ici_pipeline_parallelism=2, base_num_decoder_layers=4)
    assert measure(steps.model, steps.config.max_target_length) == measure(
        declare_shapes(steps.config), steps.config.max_target_length
    )
