"""Drafters, and the trees that they propose."""
