"""The inputs of a conversion, with a module for each file format."""
