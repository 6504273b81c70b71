"""Kernels that give each thread, or each team of threads, results of its own: maps, reductions, scans and sorts."""
