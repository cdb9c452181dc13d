"""A reader for each file format that config/file_types.py lists."""
