"""Imports the R-CNNs of torchvision, Detectron2 and MMDetection, in two steps.

`sources/` reads a checkpoint, with `configs/` for its configuration, into a `Description`.
`assembly/` builds our network from that, and never asks which source it came from.
`from_file.py` and `from_module.py` run both steps, for a file and for a live model.
"""
