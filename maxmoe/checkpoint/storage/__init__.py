"""The files of a checkpoint: writing them through Orbax, reading them, and their checksums."""
