"""From a graph's description to a recipe: lowering, fusion, and the layout of temporaries."""
