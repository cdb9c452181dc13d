"""Generates text with the training model's own blocks: the engine, the samplers that drive it, and the server."""
