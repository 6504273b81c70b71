"""The lowerings that are too long to stand beside their entries."""
