"""Trains a draft head on a target's own answers. `run.py` holds the steps in order."""
