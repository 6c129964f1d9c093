"""Comparisons, sweeps and operator comparisons, which all measure through `measurement`."""
