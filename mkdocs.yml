site_name: django-statekit
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - tables
plugins:
  - search
  - mermaid2
nav:
  - index.md
  - tutorial.md
  - guarantees.md
  - Writing machines:
      - charts.md
      - models.md
      - durable-work.md
      - queries.md
      - designing.md
      - executor.md
      - diagrams.md
  - Ways in:
      - admin.md
      - rest.md
      - live.md
      - commands.md
  - How to:
      - production.md
      - webhooks.md
      - testing.md
      - changing-charts.md
      - adopting.md
      - xstate.md
      - example.md
  - Recipes:
      - recipes/index.md
      - recipes/auth_session.md
      - recipes/circuit_breaker.md
      - recipes/debounce.md
      - recipes/optimistic_update.md
      - recipes/polling.md
      - recipes/rate_limiter.md
      - recipes/request.md
      - recipes/retry.md
      - recipes/saga.md
      - recipes/throttle.md
      - recipes/wizard.md
  - Reference:
      - reference.md
      - retry.md
      - middleware.md
      - metrics.md
      - lint.md
      - checks.md
      - limits.md
      - performance.md
      - faults.md
  - contributing.md
