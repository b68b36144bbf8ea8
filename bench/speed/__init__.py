"""Measures throughput, latency and memory."""
