"""The residual paths in which a token's state is several streams."""
