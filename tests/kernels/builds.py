"""Every build of the C++ kernels that this CPU can run."""

from maxmoe.kernels.native import build, library

BUILDS = {name: build.flags_for(name) for name in build.supported_instruction_sets()}
if "avx512_bf16" not in BUILDS:
    BUILDS["emulated_avx512_bf16"] = ["-DMAXMOE_EMULATE_AVX512_BF16", "-O1"]


def load(name):
    return library.load_build(name, *BUILDS[name])
