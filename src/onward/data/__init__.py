"""Chooses the examples of each step, and loads them."""
