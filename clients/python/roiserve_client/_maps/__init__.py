"""Detection in rasters of any size, and its results on the Earth. It needs the `geo` extra."""
