"""Specs: plain descriptions of a model and of each of its layers, from which the model is built.

A spec holds every size and setting of the part that it describes, so that part reads no config. `from_keys.py` is the
one place that turns the config's keys into specs.
"""
