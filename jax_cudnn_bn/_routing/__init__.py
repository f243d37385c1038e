"""Decides which backend runs each step of a call. `route.route` is the one place to ask."""
