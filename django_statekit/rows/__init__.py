"""Steps on locked rows: sending events, and writing state, history and jobs together."""
