"""Products of a few rows, whose matrix streams from memory straight to registers."""
