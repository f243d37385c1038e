"""What is computed: the records that describe a call, and their formulas in plain JAX."""
