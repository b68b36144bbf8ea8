"""`graft chat`: a terminal client for a server, or for a model that it loads."""
