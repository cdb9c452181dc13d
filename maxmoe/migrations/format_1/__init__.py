"""Finds what a run of format 1 has not read, so that today's order can go over it.

In that format a file was cut by its bytes into passages of about one size: runs of short documents, and parts of long
ones. These were shuffled and mixed, and row r of every batch was a stream that took passages r, r + rows and so on. A
stream's position is its passage and an offset in it.
"""
