"""Other ways to describe a graph, each a thin layer over the graph API."""
