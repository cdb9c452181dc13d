import contextlib
import gc
import os
import socket
import sys
from pathlib import Path

# Before JAX is imported. The commands that tests start inherit these.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# No test may reach a real hub, bucket or metadata server. Those that need one start a stand-in on loopback.
with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
    HUB, BUCKET = (f"127.0.0.1:{free.getsockname()[1]}" for free in (first, second))
os.environ["HF_ENDPOINT"] = f"http://{HUB}"
os.environ |= dict.fromkeys(["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"], f"http://{BUCKET}")
os.environ |= dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"], "127.0.0.1:9")
os.environ |= {"NO_GCE_CHECK": "true", "FSSPEC_GCS_TOKEN": "anon", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
os.environ["MAXMOE_RETRY_SECONDS"] = "1"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).parents[1] / ".jax_cache")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # Lowering is a seventh quicker without source lines.
if os.environ["JAX_PLATFORMS"] == "cpu":  # Tests spend their time compiling, not running.
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    if sys.version_info >= (3, 12):  # Older Pythons get a JAX that may lack it.
        os.environ["XLA_FLAGS"] += " --xla_cpu_opt_preset=FAST_COMPILE"
for name in [name for name in os.environ if name.startswith("M_")]:
    del os.environ[name]
gc.set_threshold(500_000)  # Tracing makes so many objects that looking for cycles would take a twentieth of the time.

import jax  # noqa: E402
import pytest  # noqa: E402

from maxmoe.io import faults  # noqa: E402

jax.devices()  # Starts with all 8, before a config can ask for fewer.
with contextlib.suppress(ImportError):  # The accelerator tests run without it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
    settings.load_profile("seeded")


def ignore(key):
    """Gives a key its default in every config of this process, to see which tests notice."""
    from maxmoe.config.defaults import base_config
    from maxmoe.config.schema import Config

    section = Config.sections()[Config.section_of_key()[key]]
    default = getattr(base_config(), key)
    initialize = section.__init__
    section.__init__ = lambda self, **keys: initialize(self, **keys | {key: default})


if "IGNORED_KEY" in os.environ:  # tests/config/test_every_key.py says when to use it.
    ignore(os.environ["IGNORED_KEY"])


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def with_full_patience():
    faults.reset()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in for the Hugging Face hub, with an empty cache."""
    from tests import stand_ins

    with stand_ins.hub(monkeypatch, tmp_path / "hub cache") as server:
        yield server


@pytest.fixture
def bucket(monkeypatch):
    """An empty gs://bucket."""
    from tests import stand_ins

    with stand_ins.bucket(monkeypatch) as server:
        yield server


def pytest_collection_modifyitems(items):
    """The slowest files first, so that the workers end together."""
    slowest = "bucket manual mixtures rollouts training tpu runs gmm_contract step"
    slowest += " equal_numbers hosts sampler runners submit memory gpu"
    ranks = {f"test_{name}.py": rank for rank, name in enumerate(slowest.split())}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))
