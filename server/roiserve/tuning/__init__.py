"""`roiserve tune`: finds a model's fastest settings whose answers stay within a budget."""
