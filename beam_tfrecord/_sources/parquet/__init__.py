"""Parquet files as a table format."""
