"""Fuzzes one target: main.py TARGET SECONDS FOLDER. fuzz/run sets up the sanitizers."""

import sys
from pathlib import Path

import atheris
import numpy as np
import pyarrow as pa

# Arrow pads its buffers, which would hide a kernel's small overruns.
pa.allocate_buffer = lambda size: pa.py_buffer(np.empty(size, np.uint8))

with atheris.instrument_imports(include=["beam_tfrecord"]):
    import targets

name, seconds, folder = sys.argv[1:]
target, corpus = getattr(targets, name), Path(folder, name)
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(targets.seeds()[target]):
    (corpus / f"seed-{number}").write_bytes(seed)
limits = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=4096", "-malloc_limit_mb=512"]
atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={corpus}-", *limits], target)
atheris.Fuzz()
