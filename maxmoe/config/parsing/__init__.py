"""The types of keys, and how a value of each type is read from YAML or from text."""
