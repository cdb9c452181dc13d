"""Turns each record into the token ids of one document, for each objective."""
