"""Reads TFRecord files for training, without a pipeline."""
