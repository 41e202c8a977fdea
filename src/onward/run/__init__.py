"""The training loop: `Run`, its callbacks, and the boundary between two steps."""
