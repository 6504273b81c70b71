"""The devices, behind the one interface in base.py."""
