"""Definitions of the operations on quantised numbers, and of grouped products."""
