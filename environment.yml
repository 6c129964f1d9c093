name: optimization-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  # torch and ONNX Runtime come through pip: a solve over conda alone gives a torch older than 2.11.
  - pip:
      - torch==2.13.0
      - --editable .[test]
