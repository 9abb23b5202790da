"""The CPU driver: record kernel launches once, and replay them into fixed buffers."""
