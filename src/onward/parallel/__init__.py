"""Slices, and the sum of their gradients in one fixed order."""
