"""Finds data files on a disk or in a bucket, and reads their bytes."""
