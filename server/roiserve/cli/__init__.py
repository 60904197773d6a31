"""The command line. Commands import PyTorch only when they run, so `detect` starts quickly."""
