"""Brings what earlier releases have saved into the present format, when it is opened. No other package knows of them.

| Format | Differs from the next in that |
|---|---|
| 1 | Each row of a batch read a stream of passages of its own, cut from the files by their bytes |
| 2 | Checksums were plain sums, and some records and tokens were read differently |

`records` migrates a checkpoint's JSON record, and needs nothing else. `positions` migrates its place in the data, which
needs the data too.
"""
