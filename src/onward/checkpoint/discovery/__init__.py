"""Finds the state that nobody has named: whatever the loop can reach, changes, and can read later."""
