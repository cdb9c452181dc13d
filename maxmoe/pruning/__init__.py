"""Removes the experts that contribute least: their scores, the smaller model, and its picture."""
