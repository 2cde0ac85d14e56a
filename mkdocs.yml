site_name: recurra
strict: true
use_directory_urls: false  # So that site/index.html opens without a server.
theme:
  name: readthedocs
  highlightjs: false  # It would load from another host.
extra_css: [style.css]
exclude_docs: hooks/
hooks: [docs/hooks/repository.py, docs/hooks/keys.py, docs/hooks/api.py]
markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.superfences
  - pymdownx.highlight: {noclasses: true}
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Manual:
      - A first run: index.md
      - Any model in one line: accelerate.md
      - Writing a step: scan.md
      - Cells and layers: layers.md
      - Training: training.md
      - Recipes: recipes.md
      - Keys: keys.md
      - Data formats and limits: data.md
      - Several machines: distributed.md
      - API: api.md
      - Architecture: architecture.md
      - Performance: performance.md
      - The speed of recipes: recipe-speed.md
      - Results: results.md
  - Runs: [fit.md, optimising.md, gpu.md, monitoring.md, run-folder.md, sweeps.md, export.md, extending.md]
  - Series: [forecasting.md, series.md, remaining-life.md, tables.md, series-in-python.md]
  - Long memory: [memory.md, laes.md, cells-compared.md, synthetic.md, text-and-music.md, audio.md, handwriting.md]
  - Generative models: [vae.md, vrnn.md, lifelong.md, stacks.md, stack-layers.md]
  - Vision: [images.md, ingest.md, image-classifiers.md, layer-lists.md, attention.md, saccades.md, detection.md, captions.md]
  - Language: [question-answering.md, dialogue.md, key-value.md, chat.md, sentence-vectors.md, char-autoencoder.md, noun-phrases.md]
  - Working on recurra:
      - repository/CONTRIBUTING.md
      - compiler.md
      - tasks.md
      - repository/benchmarks/README.md
      - repository/CHANGELOG.md
