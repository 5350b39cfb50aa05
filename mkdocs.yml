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
  - glossary.md
  - Writing machines:
      - charts.md
      - models.md
      - durable-work.md
      - queries.md
      - types.md
      - executor.md
      - diagrams.md
      - recipes.md
  - Ways in:
      - admin.md
      - people.md
      - rest.md
      - live.md
      - commands.md
  - How to:
      - production.md
      - tracing.md
      - webhooks.md
      - testing.md
      - changing-charts.md
      - adopting.md
      - xstate.md
  - Reference:
      - reference.md
      - retry.md
      - middleware.md
      - metrics.md
      - checks.md
      - performance.md
  - contributing.md
