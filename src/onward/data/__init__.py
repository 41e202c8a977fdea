"""Which examples a step gets, and loading them."""
