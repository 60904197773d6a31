"""Autotuning: checks and times candidate plans on the user's own machine, before one serves.

The manual and the log call this a model's trial.
"""
