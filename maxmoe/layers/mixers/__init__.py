"""Mixers: the half of a layer that lets tokens see one another. `config/mixers.py` lists them."""
