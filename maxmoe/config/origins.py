"""Says who set a key, so that a default can follow from the weights or the data while a user's choice stands."""

import enum


class Origin(enum.Enum):
    """The kind of place from which a key has its value."""

    DEFAULT = enum.auto()  # base.yml, a preset, a model's config.json, or a value that follows from other keys.
    SAVED_CONFIG = enum.auto()  # A run's config.yml. It spells out every key, whether or not anyone chose it.
    FILE = enum.auto()  # A config file of the user's.
    COMMAND_LINE = enum.auto()  # A key=value argument, or an M_<KEY> variable.
    KEYWORD = enum.auto()  # A keyword argument of `load_config` or `config.replace`.
    PROGRAM = enum.auto()  # maxmoe itself, through `config.with_values`.

    @property
    def is_chosen(self) -> bool:
        """Whether the user wrote this key."""
        return self in (Origin.FILE, Origin.COMMAND_LINE, Origin.KEYWORD)

    @property
    def is_file(self) -> bool:
        """Whether this key is from the config file that the user named, or from its `base_config` chain."""
        return self in (Origin.SAVED_CONFIG, Origin.FILE)

    @property
    def is_direct(self) -> bool:
        """Whether the user wrote this key for this one command or call, and not in a file."""
        return self in (Origin.COMMAND_LINE, Origin.KEYWORD)
