"""Claiming, running and ending jobs, and waking workers."""
