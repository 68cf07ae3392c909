# For `--sdm conda`. The workflow brings the library itself, so this holds only what it imports.
# torch comes from pip, whose CUDA build installs on a login node that has no GPU.
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - cftime==1.6.7
      - chardet==7.9.0
      - filelock==4.8.0
      - gmsh==5.0.0
      - h5py==3.16.0
      - jinja2==3.1.6
      - matplotlib==3.11.2
      - meshio==5.3.5
      - netcdf4==1.7.6
      - numpy==2.6.0
      - openpyxl==3.1.5
      - pandas==3.1.2
      - psutil==7.2.2
      - pydantic==2.14.4
      - python-calamine==0.12.0
      - python-dateutil==4.0.0
      - pytorch-optimizer==4.1.2
      - pyyaml==6.0.5
      - rich==15.0.0
      - scipy==1.18.1
      - sympy==1.14.0
      - tabulate==0.10.0
      - torch==2.16.0
      - tzdata==2026.6
      - vtk==9.7.3
      - xarray==2026.12.0
