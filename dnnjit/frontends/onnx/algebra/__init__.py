"""The sizes and values that operators are written in."""
