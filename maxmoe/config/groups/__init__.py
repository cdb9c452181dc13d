"""Groups of sections, each of which holds what one part of the program reads.

`Config` is a subclass of every group. Code below the commands takes a group, a single section or a spec, so the type
checker refuses any read of a key that is not its business.
"""
