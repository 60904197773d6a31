"""Reads rasters with GDAL, as the server would show them. Its modules need the `geo` extra."""
