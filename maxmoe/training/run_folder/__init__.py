"""The folder of a run: which job owns it, which files are its own, and which checkpoint it resumes from."""
