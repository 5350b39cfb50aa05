"""Reading and writing XState JSON."""
