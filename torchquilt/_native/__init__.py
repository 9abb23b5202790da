"""The cache folder, and building and loading C."""
