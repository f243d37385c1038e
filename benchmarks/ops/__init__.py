"""Times single batch-norm layers, forward plus backward. Run `python -m benchmarks.ops --help`."""
