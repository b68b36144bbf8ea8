"""`graft bench`: times a server, and sets its figures beside the machine's limits."""
