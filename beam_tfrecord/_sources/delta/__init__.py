"""Delta Lake tables: a log, and the Parquet files that it lists."""
