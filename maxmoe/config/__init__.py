"""Flat keys in, frozen sections out. Nothing here imports JAX."""

from maxmoe.config.loader import config_from_arguments, load_config
from maxmoe.config.schema import Config

__all__ = ["Config", "config_from_arguments", "load_config"]
