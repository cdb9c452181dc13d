"""Which keys exist, their types, and the section that each belongs to.

Defaults and meanings are in configs/base.yml alone. tests/config/test_every_key.py says what else a new key needs.
"""
