"""Structured output: from a request's constraint to the mask of each token that may come next."""
