"""The operations that slide a window over an image."""
