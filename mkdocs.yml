site_name: talweg
strict: true
validation:
  omitted_files: warn
  anchors: warn
exclude_docs: "*.py"
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            filters: ["!^_", "!^(communicator|isolate_state|evaluate|as_linear_operator|layout|hold|as_vectors)$"]
extra_css: [tables.css]
nav:
  - Getting started: index.md
  - Manual:
      - checkpoints.md
      - averaging.md
      - tracking.md
      - curvature.md
      - objective.md
      - frameworks.md
      - peers.md
  - Reference:
      - api.md
      - definitions.md
      - studies.md
      - benchmarks.md
      - curvature-speed.md
      - formats.md
      - architecture.md
