"""Sets of shards: naming them, writing them in a staging folder, and publishing them."""
