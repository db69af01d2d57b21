site_name: ttrace
site_description: Finds silent bugs in distributed training
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [site.css]

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences:
      custom_fences:
        - {name: mermaid, class: mermaid, format: !!python/name:pymdownx.superfences.fence_code_format }

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/layouts.md
      - guides/ports.md
      - guides/kernels.md
      - guides/resume.md
      - guides/audit.md
      - guides/large-models.md
      - guides/nodes.md
      - guides/ci.md
      - guides/python.md
      - guides/findings.md
  - How it works:
      - how-it-works/thresholds.md
      - how-it-works/pairing.md
      - how-it-works/exact.md
      - how-it-works/sketches.md
      - how-it-works/audit.md
      - how-it-works/architecture.md
  - Reference:
      - reference/install.md
      - Command line: reference/cli.md
      - Python API: reference/python.md
      - reference/cpp.md
      - reference/adapters.md
      - reference/capture.md
      - reference/gate.md
      - reference/rules.md
      - reference/reports.md
      - reference/format.md
      - reference/error-model.md
      - reference/limits.md
      - reference/measurements.md
      - reference/compatibility.md
