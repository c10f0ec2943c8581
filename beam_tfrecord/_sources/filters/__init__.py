"""Chooses rows: by a condition, or as a random sample."""
