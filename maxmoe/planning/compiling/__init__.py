"""Compiling the train step for TPUs and GPUs that are not there."""
