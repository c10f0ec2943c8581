"""Whole jobs: the command line, and the TFX ExampleGen."""
