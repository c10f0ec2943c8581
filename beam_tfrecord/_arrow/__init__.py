"""Array and batch helpers that Arrow itself lacks."""
