"""Loads, scores, predicts with and exports trained models."""
