"""Other ways to read and show a chart: XState, tables, diagrams and lint."""
