"""From a graph's description to a plan: lowering, fusion, and the layout of temporaries."""
