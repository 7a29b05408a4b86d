# `make docs` builds the manual into build/site. tests/docs/snippets.py says how to write a snippet.
site_name: gpuio
site_description: Asyncio-native IO for GPUs, with priorities and deadlines
site_dir: build/site
use_directory_urls: false # So that the site can be read from a folder, with no server.
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [style.css]

markdown_extensions:
  - admonition
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - autorefs
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false # One entry may describe several. tests/typing checks them.
            extensions: [docs/griffe_extension.py]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            line_length: 76
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true

nav:
  - Home: index.md
  - Install: install.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/load-a-model.md
      - guides/checkpoint-a-run.md
      - guides/offload-a-kv-cache.md
      - guides/feed-training.md
      - guides/read-scientific-arrays.md
      - guides/use-object-storage.md
      - guides/serve-between-machines.md
      - guides/share-memory.md
      - guides/read-from-a-kernel.md
      - guides/call-from-c-and-java.md
      - guides/come-from-kvikio.md
      - guides/test-your-code.md
      - guides/find-out-why-it-is-slow.md
      - guides/write-a-transport.md
  - Reference:
      - reference/index.md
      - reference/context.md
      - reference/requests.md
      - reference/signals-and-forks.md
      - reference/sources.md
      - reference/models.md
      - reference/arrays.md
      - reference/chunked-arrays.md
      - reference/pipelines.md
      - reference/block-store.md
      - reference/integrations.md
      - reference/server.md
      - reference/observing.md
      - reference/testing.md
      - reference/commands.md
      - reference/benchmarks.md
      - reference/c.md
      - reference/transports.md
      - reference/stored-formats.md
  - Background:
      - performance.md
      - guarantees.md
      - verification.md
      - architecture.md
      - protocol.md
      - Changelog: repository/CHANGELOG.md
not_in_nav: /repository/
