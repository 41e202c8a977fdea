"""Turns the state of each kind of object into JSON and tensors, and back."""
