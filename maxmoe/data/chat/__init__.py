"""Renders conversations through a chat template, and finds the tokens that are trained."""
