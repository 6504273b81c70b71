"""Other libraries' interfaces and formats, each a thin layer over the graph API."""
