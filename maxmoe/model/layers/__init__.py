"""The parts of a block. They run inside shard_map, on one device's own tokens."""
