"""The names that a key can take, as tables that are known without importing what they name."""
