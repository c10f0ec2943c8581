# `make docs` builds this.
site_name: beam-tfrecord
site_dir: build/site
theme: readthedocs

nav:
  - Overview: index.md
  - Guide: guide.md
  - Recipes: recipes.md
  - Inputs: inputs.md
  - BigQuery: bigquery.md
  - Writing a data set: writing.md
  - Reading a data set: reading.md
  - Type mapping: mapping.md
  - Transforms: transforms.md
  - Codecs: codecs.md
  - Command line: cli.md
  - Training: training.md
  - TFX: tfx.md
  - Runners: runners.md
  - Object stores: object-stores.md
  - API reference: api.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md
  - File formats: formats.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/as-installed]
          options:
            allow_inspection: false
            heading_level: 3
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_labels: false
            separate_signature: true
            show_signature_annotations: true
            members_order: source
            filters: ["!^_"]
