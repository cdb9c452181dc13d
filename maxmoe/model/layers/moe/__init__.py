"""The Mixture-of-Experts layer: router, token exchange and experts."""
