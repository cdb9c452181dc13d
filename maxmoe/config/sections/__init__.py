"""Which keys exist, their types, and the section that each belongs to.

Defaults and meanings are in configs/base.yml alone.
"""
