"""The test kit for authors of passes and drivers."""
