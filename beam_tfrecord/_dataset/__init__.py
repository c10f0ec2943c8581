"""A data set of TFRecord files: how every reader opens one, and what it holds."""
