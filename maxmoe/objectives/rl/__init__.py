"""Reinforcement learning: rollouts, and the reward functions that score them."""
