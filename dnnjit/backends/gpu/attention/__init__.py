"""The attend anchor on a GPU's tiles."""
