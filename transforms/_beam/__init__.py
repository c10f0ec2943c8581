"""The Beam plumbing that the public transforms share."""
