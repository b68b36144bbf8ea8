"""Adapters by name: finding, loading, rebasing and evicting them."""
