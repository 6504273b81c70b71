"""The row kernel: several passes over a block of rows, which stays in the cache from one to the next."""
