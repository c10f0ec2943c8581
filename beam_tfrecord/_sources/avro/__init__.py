"""Avro files as a table format."""
