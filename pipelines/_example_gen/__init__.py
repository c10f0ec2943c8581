"""What the ExampleGens are made of. Workers import `inputs` and `stock_csv`, and may lack TFX."""
