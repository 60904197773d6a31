"""What clients and the server agree on, beyond the messages."""

DEFAULT_SERVER = "localhost:50051"
REQUEST_ID_HEADER = "x-request-id"
CALLER_HEADER = "x-roiserve-caller"
"""Names a client's several connections as one caller, for fair queuing."""
