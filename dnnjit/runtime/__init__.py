"""Devices, compilers, buffers and plans."""
