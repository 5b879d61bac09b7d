# Each target creates the environment when it is missing. ARGS goes to the command, for example:
#   make pannuke-pipeline ARGS="--data monuseg --preset small"
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# PyTorch's build: pypi (CUDA 13 on Linux), cpu, cu126 or cu130. The environment remembers it.
INSTALLED := $(patsubst $(VENV)/.ready-%,%,$(wildcard $(VENV)/.ready-*))
TORCH ?= $(or $(INSTALLED),pypi)
READY := $(VENV)/.ready-$(TORCH)
OF_THE_BUILD := ^(torch==|torchvision==|triton==|nvidia-|cuda-)

.PHONY: demo starter pannuke-pipeline pannuke-ablations pancreas-stride-sweep dashboards benchmark setup test lint lint-page lock

demo starter pannuke-pipeline pannuke-ablations pancreas-stride-sweep dashboards: $(READY)
	$(BIN)/dotseg $@ $(ARGS)

benchmark: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

setup: $(READY)

# The tests' networks are tiny, so a process per core is quicker than a thread per core. Their subprocesses start
# sooner from bytecode, and glibc is told to keep freed memory, which saves page faults.
test: $(READY)
	$(BIN)/python -m compileall -q src/dotseg/core src/dotseg/inference datamodules launch lightning_modules mmdet_configs postprocess
	OMP_NUM_THREADS=1 MALLOC_MMAP_THRESHOLD_=1000000000 MALLOC_TRIM_THRESHOLD_=1000000000 \
		$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Checks the types and the layout of the labelling page's scripts. Needs Node.js.
lint-page:
	npx --yes --package typescript@5.9.3 tsc --project launch/annotate/page/jsconfig.json
	npx --yes prettier@3.6.2 --print-width 120 --check launch/annotate/page/*.js

# Needs uv. Of the three builds of the module cv2, the lock keeps one that needs no libGL.
lock:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 --only-binary :all: \
		--no-emit-package opencv-python --no-emit-package opencv-contrib-python-headless \
		--no-annotate --no-header --quiet --output-file requirements.lock

$(READY): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 14) else "dotseg needs Python 3.11 to 3.13: set PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
ifneq ($(filter-out $(TORCH),$(INSTALLED)),)
	rm $(VENV)/.ready-$(INSTALLED)
	$(BIN)/pip freeze | grep -E '$(OF_THE_BUILD)' | xargs $(BIN)/pip uninstall --quiet --yes
endif
ifeq ($(TORCH),pypi)
	$(BIN)/pip install --quiet --no-deps --only-binary :all: --requirement requirements.lock
else
	grep -Ev '$(OF_THE_BUILD)' requirements.lock > $(VENV)/others.lock
	$(BIN)/pip install --quiet --no-deps --only-binary :all: --requirement $(VENV)/others.lock
	$(BIN)/pip install --quiet --index-url https://download.pytorch.org/whl/$(TORCH) \
		$(addsuffix +$(TORCH),$(shell grep -E '^torch(vision)?==' requirements.lock))
endif
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
