"""The attend anchor on CPUs."""
