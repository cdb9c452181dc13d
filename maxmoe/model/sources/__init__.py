"""`Source`, the interface through which stored weights are read, and the sources that wrap or replace another."""
