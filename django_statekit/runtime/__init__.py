"""Applying steps to locked rows, and running the jobs that they leave."""
