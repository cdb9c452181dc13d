"""Paged attention on a real chip. On a CPU, ../test_paged_attention.py interprets its kernels."""

import pytest

from maxmoe.kernels.paged.selection import PAGE_SIZES, PagedChoice
from maxmoe.parallel.target import Target
from tests.kernels.test_paged_attention import CASES, check

TARGET = Target.local()

pytestmark = [pytest.mark.accelerator, pytest.mark.skipif(TARGET.is_host, reason="needs an accelerator")]


@pytest.mark.parametrize("name", CASES)
def test_the_chips_own_kernel_follows_the_formula(name):
    choice = PagedChoice(TARGET)
    check(choice.build(choice.usable()[0]), name, PAGE_SIZES[TARGET.platform])
