"""Compiling the train step for TPUs that are not there."""
