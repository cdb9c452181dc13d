"""Fixes the commits on the hub that a run reads, so that its hosts and its restarts all get the same files."""

import zlib

import numpy as np

from maxmoe.config.schema import Config
from maxmoe.io.errors import RunError
from maxmoe.parallel.process import hosts


def with_pinned_revisions(config: Config) -> Config:
    """Loading has pinned the model's commit. This adds the tokenizer's, for which loading need not ask the hub."""
    folder, is_used = (
        config.tokenizer_folder,
        config.tokenizer.tokenizer_path and config.data.dataset_type != "synthetic",
    )
    # A name may be a folder on one host and not on another, so all of them take part whatever they find.
    if commit := hosts.on_every_host(lambda: folder.commit() if is_used and folder.is_on_the_hub else ""):
        config = config.with_values(tokenizer_revision=commit)
    own = zlib.crc32(f"{config.hub.hf_revision} {config.tokenizer.tokenizer_revision}".encode())
    largest, negated_smallest = hosts.largest_of_hosts(np.array([own, -own], np.int64))
    if largest != -negated_smallest:
        raise RunError(
            "The hosts have different commits of the model or tokenizer, as happens if the hub changes or fails while "
            "they start. Run the same command again, or name one in hf_revision or tokenizer_revision."
        )
    return config
