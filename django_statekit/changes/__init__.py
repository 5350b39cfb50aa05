"""What migrations know of a chart, and what they do to stored data. Nothing here runs a query."""
