"""A seeded run of a small shop under crashes, and an independent check of what it left."""
