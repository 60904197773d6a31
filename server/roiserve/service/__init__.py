"""What every protocol shares: it checks, admits, decodes, runs and counts each request."""
