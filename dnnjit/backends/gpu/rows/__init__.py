"""The row kernel: several passes over each row, by a team of threads."""
