"""Graphs as users build them, and their way to a plan."""
