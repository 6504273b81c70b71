"""C++ for CPUs, from the templates in templates/cpu."""
