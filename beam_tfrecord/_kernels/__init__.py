"""The compiled loops that Arrow lacks. All but `python_rows` release the GIL."""

from importlib.util import find_spec

_NAMES = "csv_rows decoder deflater encoder framing gathering hashing json_rows python_rows"

if not all(find_spec(f"{__name__}.{name}") for name in _NAMES.split()):
    raise ImportError(
        f"beam-tfrecord's kernels are not built for this Python in {__path__[0]}.\n"
        "In a checkout, run `pip install -e .` (or `make demo`). "
        "To use an installed copy, start Python outside the checkout."
    )
