"""What the trainer does between two steps."""
