site_name: eqxrl
# The manual links to each algorithm's page, results and code, so it is built from the root.
docs_dir: .
exclude_docs: |
  /*
  !/README.md
  !/CHANGELOG.md
  !/CONTRIBUTING.md
  !/assets/
  !/docs/
  !/algorithms/
  !/eqxrl/
  !/notebooks/
  !/tests/
  __pycache__/
validation:
  anchors: warn
  unrecognized_links: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, toc.integrate]
extra_css: [docs/style.css]
markdown_extensions:
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
plugins:
  - search: {separator: '[\s\-.,()=\[\]]+'}
  - same-dir
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            docstring_options: {warn_missing_types: false}
hooks: [docs/tables.py, docs/linked_files.py]
not_in_nav: |
  /algorithms/results/
  /tests/
nav:
  - Home: README.md
  - docs/getting-started.md
  - docs/agents.md
  - docs/purejaxrl.md
  - docs/stable-baselines3.md
  - Your problem:
      - docs/own-env.md
      - docs/python-envs.md
      - docs/pixels.md
      - docs/goals.md
      - docs/teams.md
      - docs/troubleshooting.md
  - Your idea:
      - docs/own-network.md
      - docs/research.md
      - docs/own-algorithm.md
  - Experiments:
      - docs/tuning.md
      - docs/devices.md
      - docs/going-on.md
      - docs/logging.md
      - docs/papers.md
  - Robots:
      - docs/robots.md
      - docs/randomization.md
      - docs/export.md
  - Algorithms:
      - algorithms/ppo/README.md
      - algorithms/dqn/README.md
      - algorithms/c51/README.md
      - algorithms/qrdqn/README.md
      - algorithms/iqn/README.md
      - algorithms/rainbow/README.md
      - algorithms/pqn/README.md
      - algorithms/sac/README.md
      - algorithms/td3/README.md
      - algorithms/tqc/README.md
      - algorithms/crossq/README.md
      - algorithms/ippo/README.md
      - algorithms/reinforce/README.md
  - Evidence:
      - docs/results.md
      - docs/speed.md
      - algorithms/parity/README.md
      - algorithms/parity/lock_step/README.md
      - algorithms/parity/gpu_counts/README.md
  - Reference:
      - docs/command-line.md
      - docs/library.md
      - docs/envs.md
      - docs/formats.md
      - docs/api.md
      - docs/code.md
      - CONTRIBUTING.md
      - CHANGELOG.md
