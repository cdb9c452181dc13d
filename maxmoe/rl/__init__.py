"""Plays episodes: the model generates, the user's tools and environment answer, and the reward functions score."""
