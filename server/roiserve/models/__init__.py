"""The detector contract, the parts that detectors share, and model folders."""
