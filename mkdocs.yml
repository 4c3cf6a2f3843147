site_name: halfmode
site_dir: build/site
use_directory_urls: false  # so that the site also opens from disk
hooks: [docs/site_hooks.py]
extra_css: [docs/site.css]
watch: [README.md, src]

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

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
            filters: ["!^_"]
            show_source: false
            show_bases: false
            separate_signature: true
            docstring_section_style: list
            members_order: alphabetical

nav:
  - Home: README.md
  - docs/ideas.md
  - Walk-throughs:
      - docs/modelling.md
      - docs/fit-config.md
      - docs/subhalo-follow-up.md
      - docs/limit.md
      - docs/self-interacting.md
      - docs/forecasts.md
      - docs/real-lenses.md
      - docs/galaxies.md
      - docs/papers.md
      - docs/simulated-lenses.md
      - docs/extending.md
  - Reference:
      - docs/commands.md
      - docs/config.md
      - docs/galaxy-reference.md
      - docs/fit-results.md
      - docs/files.md
      - docs/models.md
      - docs/conventions.md
      - docs/api.md
  - Evidence:
      - docs/method.md
      - docs/validation.md
      - docs/galaxy-validation.md
      - docs/performance.md
      - What it cannot do: docs/limitations.md
  - Project:
      - docs/code-map.md
      - docs/credits.md
      - CHANGELOG.md
