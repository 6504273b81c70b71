"""Finding and running hiprtc, NVRTC and the host's C++ compiler, and reading what they make."""
