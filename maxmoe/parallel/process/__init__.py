"""The set-up of a process: its devices, its compiler's flags and cache, and its place in a job of many hosts."""
