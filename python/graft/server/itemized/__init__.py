"""What the Responses and Messages APIs share: a conversation and a reply are lists of items.

Each restates its request in the fields of a chat completion, so the server's flags and limits mean
the same on every route.
"""
