"""Tracked state to files and back."""
