# Each target sets up what it needs, in a virtual environment of its own.
#
#   make bench ARGS="--no-peers mamba"    the benchmark; ARGS=--help lists its modes
#   make test ARGS=tests/api          the tests, on the GPU if there is one
#   make lint                             ruff, mypy and clang-format
#   make sass, make plans                 listings to compare before and after a change
#   make ci                               all that a change must pass
#   make wheel WHEEL_PYTHON=3.13          a manylinux wheel in dist/; needs micromamba
#   make clean
#
# JAX_OPS_CUDA=OFF builds without the kernels. JAX="jax==0.10.2" pins JAX in a new VENV.
# A driver of CUDA 12 needs CUDA=cuda12 and JAX_OPS_TOOLKIT: see docs/install.md.

PYTHON ?= python3
VENV ?= .venv
JAX ?= jax
CUDA ?= cuda13
WHEEL_PYTHON ?= $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())')
export JAX_OPS_CUDA ?= AUTO

BUILD := build/$(patsubst .%,%,$(notdir $(VENV)))
TOOLS := $(BUILD)/tools
WHEEL = $$(ls $(BUILD)/wheel/*.whl)
PIP := $(VENV)/bin/python -m pip --disable-pip-version-check install --quiet
SOURCES := pyproject.toml $(shell find xla_ext) $(shell find jax_ops -name '*.py' -o -name '*.pyi')
PRINT_NEEDS := import tomllib; \
  print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")
RELEASE := $(abspath build/release-$(WHEEL_PYTHON))
IN_RELEASE := micromamba run --prefix $(RELEASE)/tools

ifeq ($(shell nvidia-smi -L >/dev/null 2>&1 && echo driver),driver)
EXTRAS := bench,$(CUDA)
else
EXTRAS := bench
endif

MODULE := $(VENV)/module-$(JAX_OPS_CUDA)
needs = $(MODULE) $(VENV)/needs-$(EXTRAS)-$(1)

.PHONY: bench test lint sass plans ci wheel clean
.NOTPARALLEL:

bench: $(call needs,bench)
	$(VENV)/bin/python -m bench $(ARGS)

test: $(call needs,test) $(VENV)/compiler
	$(VENV)/bin/python -m pytest --numprocesses auto --maxprocesses 4 $(ARGS)

lint: $(call needs,test) $(call needs,lint)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	find xla_ext tests \( -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh' \) \
	  -exec $(VENV)/bin/clang-format --dry-run --Werror {} +

sass: $(call needs,sass)
	@$(VENV)/bin/python -m tools.sass $(ARGS)

plans: $(call needs,bench)
	@$(VENV)/bin/python -m tools.plans $(ARGS)

ci:
	.ci/run

# The C++ runtime is linked in, since manylinux_2_28's is older than the compiler.
wheel: $(RELEASE)/installed
	rm -rf $(RELEASE)/wheel
	$(IN_RELEASE) env JAX_OPS_CUDA=ON JAX_OPS_GPUS=all JAX_OPS_TOOLKIT=$(RELEASE)/tools \
	  CUDAHOSTCXX=$(RELEASE)/tools/bin/x86_64-conda-linux-gnu-c++ \
	  LDFLAGS='-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL' \
	  python -m build --wheel --no-isolation --skip-dependency-check \
	  --outdir $(RELEASE)/wheel -Cbuild-dir=$(RELEASE)/native
	$(IN_RELEASE) auditwheel repair --only-plat --plat manylinux_2_28_x86_64 \
	  --wheel-dir $(RELEASE)/wheel/repaired $(RELEASE)/wheel/*.whl
	$(IN_RELEASE) python -m venv --clear $(RELEASE)/trial
	$(RELEASE)/trial/bin/python -m pip install --quiet $(RELEASE)/wheel/repaired/*.whl
	$(RELEASE)/trial/bin/python -I -m jax_ops
	install -D --mode 644 --target-directory dist $(RELEASE)/wheel/repaired/*.whl

clean:
	rm -rf build dist $(VENV)

# This compiler would write its own folder into the module's search path.
$(RELEASE)/installed: tools/wheel.yml pyproject.toml
	micromamba create --yes --quiet --prefix $(RELEASE)/tools --file $< python=$(WHEEL_PYTHON)
	sed -i 's/-rpath [^ }]*//' $(RELEASE)/tools/lib/gcc/*/*/specs
	$(IN_RELEASE) python -c '$(PRINT_NEEDS)' | grep -v ^nvidia >$(RELEASE)/needs.txt
	$(IN_RELEASE) python -m pip install --quiet -r $(RELEASE)/needs.txt auditwheel build
	touch $@

$(VENV)/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	  "jax-ops needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1'
	touch $@

# The build requirements pin an old jaxlib, so they get an environment apart. Keeping it, where pip
# would make a new one each time, is what makes rebuilds incremental.
$(TOOLS)/installed: pyproject.toml $(VENV)/created
	$(VENV)/bin/python -m venv $(TOOLS)
	$(TOOLS)/bin/python -c '$(PRINT_NEEDS)' >$(TOOLS)/needs.txt
	$(TOOLS)/bin/python -m pip --disable-pip-version-check install --quiet --no-compile \
	  -r $(TOOLS)/needs.txt build 'cmake>=3.26' ninja
	touch $@

$(MODULE): $(SOURCES) $(TOOLS)/installed
	rm -rf $(BUILD)/wheel $(VENV)/module-*
	PATH="$(abspath $(TOOLS))/bin:$$PATH" python -m build --wheel --no-isolation \
	  --outdir $(BUILD)/wheel -Cbuild-dir=$(BUILD)/native
	$(PIP) --force-reinstall --no-deps $(WHEEL)
	touch $@

# `bench` is an extra of the package; `test`, `lint` and `sass` are dependency groups.
$(VENV)/needs-$(EXTRAS)-%: pyproject.toml | $(MODULE)
	$(PIP) "$(WHEEL)[$(EXTRAS)]" '$(JAX)' $(addprefix --group ,$(filter-out bench,$*))
	touch $@

# The plugin must have jaxlib's version.
$(VENV)/compiler: $(VENV)/needs-$(EXTRAS)-test
	rm -rf $@
	$(VENV)/bin/python -c 'from jaxlib.version import __version__ as v; \
	  print(f"jax-cuda13-pjrt=={v}\njax-cuda13-plugin=={v}")' >$@.txt
	$(PIP) --no-deps --target $@ --constraint $@.txt --group compiler
	mkdir -p $@
