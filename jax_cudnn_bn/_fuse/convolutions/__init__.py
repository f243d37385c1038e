"""Rewrites of the convolutions beside a norm, which stay XLA's.

Each file holds one form, the pattern that finds it, and the rule for when it pays.
`benchmarks/layers.py` measures those rules.
"""
