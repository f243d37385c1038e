"""What runs a call: the families of kernels, their table, and the route through it."""
