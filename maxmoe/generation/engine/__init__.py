"""The generation engine: continuous batching over a paged cache.

In each step the scheduler picks some tokens of many texts, `batch` lays them out as arrays, the compiled step runs
them through the model, and the engine gives each request its new tokens.
"""
