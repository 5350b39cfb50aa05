"""A job's life as pure functions. Rows and the executor both store what these return."""
