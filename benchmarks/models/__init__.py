"""Whole training and inference steps of real models, on the framework's batch norm and on ours."""
