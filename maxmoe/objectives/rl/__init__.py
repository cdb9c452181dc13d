"""Samples the rollouts of reinforcement learning, and scores them with the user's reward functions."""
