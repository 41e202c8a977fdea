"""What makes a model that FSDP2 has sharded give the bytes of an unsharded one, on any number of ranks."""
