"""Built-in tasks, a folder each, beside what they share."""
