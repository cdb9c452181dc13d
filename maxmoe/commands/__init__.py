"""The commands, one in each module, and the loading of the config that they hand to the packages below."""
