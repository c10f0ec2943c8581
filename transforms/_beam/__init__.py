"""The Beam plumbing that the public transforms share.

Our steps' functions are marked `@no_annotations`, because their annotations are for mypy. Beam
takes milliseconds to check each one, and fails on a generic class or a user's NumPy integer. It
is given the output type alone, with `with_output_types`, since that decides the coder.
"""
