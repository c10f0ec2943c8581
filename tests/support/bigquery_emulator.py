"""Starts bqemulator, in its own environment, without the DuckDB extensions that it would fetch."""

import os
import sys

os.environ["BQEMU_ENABLE_FORMAT_EXTENSIONS"] = "false"

from bqemulator import cli
from bqemulator.storage.engine import DuckDBEngine

DuckDBEngine._load_spatial = lambda *_: None
cli.main(["start", *sys.argv[1:]])
