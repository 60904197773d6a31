"""The Open Inference Protocol, which KServe and Triton's clients speak."""
