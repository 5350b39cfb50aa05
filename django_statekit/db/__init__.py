"""Compiled reads and writes, the transaction and the database's clock."""
