site_name: Rollflow
site_description: Reinforcement-learning algorithms as execution plans
strict: true
# So that the built pages also open from a disk.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__
not_in_nav: /source/
hooks:
  - docs/site_pages.py
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [site.css]

markdown_extensions:
  - tables
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How to:
      - Run experiments:
          - cli.md
          - sweeps.md
          - best-policy.md
          - trackers.md
          - debugging.md
          - checkpoints.md
          - tune.md
          - export.md
      - Write an algorithm:
          - plans.md
          - operators.md
          - worked-plans.md
          - batches.md
          - policies.md
          - objectives.md
          - ops.md
          - memory.md
          - replay.md
          - trainers.md
          - research.md
          - tensorflow.md
      - Bring a task:
          - environments.md
          - multi-agent.md
          - tensor-environments.md
          - offline.md
          - external-simulators.md
      - Change a run as it goes:
          - leagues.md
          - curricula.md
          - fine-tuning.md
      - Use more hardware:
          - scaling.md
          - devices.md
      - Come from RLlib:
          - migration.md
          - porting.md
          - rllib-objects.md
  - Algorithms:
      - algorithms.md
      - algorithms/ppo.md
      - algorithms/a2c.md
      - algorithms/a3c.md
      - algorithms/impala.md
      - algorithms/appo.md
      - algorithms/ddppo.md
      - algorithms/easgd.md
      - algorithms/asp.md
      - algorithms/dqn.md
      - algorithms/apex.md
      - algorithms/sac.md
      - algorithms/td3.md
      - algorithms/offline.md
      - algorithms/cppo.md
      - algorithms/vmpo.md
      - algorithms/lookahead.md
  - Reference:
      - config.md
      - Python API:
          - api-rollflow.md
          - api-algorithms.md
          - api-batches.md
          - api-cli.md
          - api-core.md
          - api-dataflow.md
          - api-envs.md
          - api-execution.md
          - api-offline.md
          - api-policies.md
          - api-rllib.md
          - api-testing.md
          - api-training.md
          - api-workers.md
      - rllib-keys.md
      - benchmarks.md
      - architecture.md
      - changelog.md
