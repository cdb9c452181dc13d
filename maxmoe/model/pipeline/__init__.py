"""Pipeline parallelism: the circular schedule, and the slots in which each stage holds its layers."""
