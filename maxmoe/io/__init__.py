"""Input and output: files on disks, in buckets and on the hub, the console, signals, and the errors that users see."""
