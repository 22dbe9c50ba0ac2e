"""Where a Data layer's records come from."""
