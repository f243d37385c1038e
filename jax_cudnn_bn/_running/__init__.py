"""Runs a routed call on one device's share of the data."""
