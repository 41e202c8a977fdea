"""What a run writes down and shows as it goes."""
