"""The Beam plumbing that the public transforms share.

Our steps' functions are marked `@no_annotations`, because their annotations are for mypy. Beam
takes milliseconds to check each annotation, and fails on a generic class or a user's NumPy integer.
So Beam is told only the output type, with `with_output_types`, since that decides the coder.
"""
