"""Rules for the operators whose indices are data, for resizing and for dropout."""
