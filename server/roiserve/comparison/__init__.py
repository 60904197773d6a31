"""Whether two things give the same answers: models, servers, or recordings of either."""
