"""Programs, the regions that they are cut into, and the ports between those."""
