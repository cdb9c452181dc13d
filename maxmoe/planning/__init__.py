"""What a config will cost, worked out without compiling."""
