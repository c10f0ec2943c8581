"""The inputs of a conversion, with a module or a folder for each format."""
