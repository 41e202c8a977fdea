"""What the commands do to a run folder."""
