# conda env create -f environment.yml && conda activate localformer
name: localformer
channels: [conda-forge]
dependencies:
  - python=3.11
  - pip
  - pip:
      - -e .[scan,seg,onnx,dev] # pyproject.toml holds the dependency list
