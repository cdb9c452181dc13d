"""Starts a training job: through XPK, as a JobSet on plain GKE, or as processes on this host."""
