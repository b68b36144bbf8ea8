"""`graft compare`: how far two set-ups differ on the same prompts."""
