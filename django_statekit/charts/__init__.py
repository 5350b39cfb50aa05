"""Statecharts and the pure step. Nothing here imports Django or Celery."""
