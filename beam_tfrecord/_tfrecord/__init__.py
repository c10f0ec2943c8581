"""Reads and writes single TFRecord files."""
