"""A depthwise layer between two norms: `python -m benchmarks.depthwise`."""
