"""The conversion engine, which plans tasks and runs them. It needs no Beam."""
