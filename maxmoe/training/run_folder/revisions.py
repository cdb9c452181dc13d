"""Fixes the commits on the hub that a run reads, so that its hosts and its restarts all get the same files."""

from typing import TypeVar

from maxmoe.config.groups.data import DataSettings
from maxmoe.io.errors import RunError
from maxmoe.parallel.process import hosts

Settings = TypeVar("Settings", bound=DataSettings)


def with_pinned_revisions(config: Settings) -> Settings:
    """Pins the tokenizer's commit, as loading has pinned the model's, and checks that all hosts have the same ones."""
    folder = config.tokenizer_folder
    is_used = config.tokenizer.tokenizer_path and config.data.dataset_type != "synthetic"
    # A name may be a folder on one host and not on another, so all of them take part whatever they find.
    if commit := hosts.on_every_host(lambda: folder.commit() if is_used and folder.is_on_the_hub else ""):
        config = config.with_values(tokenizer_revision=commit)
    revisions = [config.hub.hf_revision, config.tokenizer.tokenizer_revision]
    if any(theirs != revisions for theirs in hosts.from_every_host(revisions)):
        raise RunError(
            "The hosts have different commits of the model or tokenizer, as happens if the hub changes or fails while "
            "they start. Run the same command again, or name one in hf_revision or tokenizer_revision."
        )
    return config
