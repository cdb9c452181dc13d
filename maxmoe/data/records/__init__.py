"""Reads a record as text, as token ids or as a conversation, whichever columns and field names it uses."""
