"""Renaming, pruning, checking and repairing what is stored."""
