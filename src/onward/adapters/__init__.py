"""Adapters for other trainers. Like recipes, they use only `onward` and `onward.toolkit`."""
