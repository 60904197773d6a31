from tests.server.conftest import client, hub_cache, model_folder, pem, server, spec

__all__ = ["client", "hub_cache", "model_folder", "pem", "server", "spec"]
