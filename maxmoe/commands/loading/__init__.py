"""Ranks the places that set keys, from base.yml to the command line, and resolves them into one Config."""
