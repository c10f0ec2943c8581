"""What the ExampleGens are made of.

Workers may lack TFX, so only `driver`, `executors` and `options` import it.
"""
