"""Converts Arrow columns to tf.Example features, and back."""
