"""ONNX exports that spare a test the start of a second PyTorch."""


def export_in_this_process(monkeypatch):
    """For a test in which no other thread runs a model while one is exported at its load."""
    from roiserve.convert.export import export_graph  # slow to import

    monkeypatch.setattr(
        "roiserve.engines.graph_cache.export_in_subprocess",
        lambda folder: export_graph(folder.load()),
    )
