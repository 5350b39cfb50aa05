"""Running a machine in memory, with no database or broker."""
