"""Run folders at s3://. Imported only when one is opened, because s3fs is an extra and slow to load."""
