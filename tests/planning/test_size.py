import pytest

import maxmoe
from maxmoe.model.decoder import declare_model
from maxmoe.parallel import runtime
from maxmoe.parallel.mesh import build_mesh
from maxmoe.planning.size import measure
from tests.support import SMALL


def size_of(**keys):
    config = maxmoe.load_config(**keys | {"cpu_devices": 1})
    return measure(declare_model(config, build_mesh(config.mesh, runtime.devices(config.run))), config)


@pytest.mark.parametrize("preset", ["deepseek3-671b", "deepseek3-671b-2dfsdp"])
def test_deepseek_v3_has_its_published_size(preset):
    size = size_of(model_name=preset)
    assert (size.total_params // 10**9, size.active_params // 10**9) == (671, 37)


def test_flops_count_active_experts_and_causal_attention():
    projections = 16 * 8 + 8 * 4 * 10 + 16 * (8 + 4) + 8 * 4 * (6 + 7) + 4 * 7 * 16
    scores_and_values = 4 * (10 + 7) * 16 // 2
    dense, moe, head = 3 * 16 * 24, 16 * 8 + (2 + 1) * 3 * 16 * 8, 16 * 264
    assert size_of(**SMALL).flops_per_token == 6 * (3 * (projections + scores_and_values) + dense + 2 * moe + head)
