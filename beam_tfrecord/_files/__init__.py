"""Paths, patterns and shard names, on local disks and object stores."""
