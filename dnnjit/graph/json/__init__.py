"""Graphs in hipDNN's JSON."""
