# What `make wheel` builds with. Machine code from CUDA 12 also runs under drivers of CUDA 13.
channels: [conda-forge, nodefaults]
dependencies:
  - cuda-nvcc-impl=12.9
  - gxx_linux-64=13
  - sysroot_linux-64=2.28
  - cmake
  - ninja
  - patchelf
  - pip
