"""Targets as data, and the choice of tiles."""
