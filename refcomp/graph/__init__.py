"""Graph passes: layouts, fusion, folding and the memory plan."""
