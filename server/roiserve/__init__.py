"""The roiserve server. Its interfaces are the command line and gRPC; these modules are private."""
