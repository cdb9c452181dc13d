"""Mixers: the half of a layer that lets tokens see one another. `config/tables/mixers.py` lists them."""
