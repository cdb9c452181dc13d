"""A reader for each file format that config/tables/file_types.py lists."""
