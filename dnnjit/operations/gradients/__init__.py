"""The gradient rules that are too long to stand beside their entries."""
