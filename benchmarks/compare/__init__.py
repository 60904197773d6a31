"""roiserve beside what a user would pick instead, on the same weights, images and cores."""
