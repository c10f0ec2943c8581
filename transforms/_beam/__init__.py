"""The Beam plumbing that the public transforms share.

Beam checks a step's extra arguments against the function's annotations, and fails on a generic
class or on a user's NumPy integer. Where a step gives `Any` to `with_input_types`, that is why.
"""
