"""Protects a run's folder and metrics file from other jobs, and pins the hub's commits that the run reads."""
