"""Converts Python rows to Arrow batches."""
