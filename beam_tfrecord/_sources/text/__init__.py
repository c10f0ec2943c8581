"""CSV, TSV and JSON Lines as table formats. Each is read twice: for its types, then its rows."""
