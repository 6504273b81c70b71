"""Reading a model and its weights."""
