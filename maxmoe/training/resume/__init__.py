"""Finds the state from which a run starts, and checks that a resumed run is the one that was saved."""
