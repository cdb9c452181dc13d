"""The sampler's runners on a real chip. On a CPU, test_runners.py interprets them."""

import pytest

from maxmoe.kernels.runners import selection
from maxmoe.parallel.target import Target
from tests.kernels.test_runners import check

TARGET = Target.local()
CASES = [(name, x) for name, own in selection.RUNNERS.items() if TARGET.platform in own.platforms for x in own.formats]

pytestmark = [pytest.mark.accelerator, pytest.mark.skipif(TARGET.is_host, reason="needs an accelerator")]


@pytest.mark.parametrize(("name", "format"), CASES)
def test_each_runner_follows_the_formula_in_each_format(name, format):
    check(selection.RunnerChoice(TARGET, name, format).build(name), format)
