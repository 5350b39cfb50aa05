"""A chart as Mermaid, DOT and SVG."""
