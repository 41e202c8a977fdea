"""The processes of a run, its slices, and the sum of their gradients in one fixed order."""
