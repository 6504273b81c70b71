"""Kernel templates: hip/ for GPUs, cpu/ for the host, sim/ for the simulator."""
