"""What every HTTP route shares: sockets, access control, limits, bodies and replies."""
