PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
NATIVE := $(shell find benchmarks ops testing tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
KERNEL_INPUTS := pyproject.toml ops/CMakeLists.txt ops/kernels.cmake ops/cuda_toolchain.py $(filter ops/%,$(NATIVE))

# Where PyTorch's CPU build is.
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu

.PHONY: serve install install-tests install-all frameworks stock-clients test quick-test lint proto wheel
.PHONY: check-ort-api check-workflows image-check package-check floor-check gpu-check gpu-wheels clean

# Arguments for the server go in ARGS: make serve ARGS="--port 6000"
serve: export ROISERVE_HTTP_PORT ?= 8051
serve: install
	@$(BIN)/roiserve serve $(ARGS)

# `install` is what serving needs on this machine, and `install-tests` adds the tests' packages.
# `install-all` adds CUDA even with no GPU, for the tests over the mock of CUDA.
# .installed names the largest so far, so that a later rebuild takes nothing away.
largest = $(firstword $(filter $1 $(shell cat $(VENV)/.installed 2>/dev/null),install-all install-tests install))

# The packages are fetched while the kernels compile.
install install-tests install-all: | $(BIN)/pip
	@$(MAKE) --silent --no-print-directory --jobs 2 PROFILE=$(call largest,$@) $(VENV)/.installed

PROFILE := install
WITH_MOCK := $(filter install-all,$(PROFILE))
WITH_CUDA = $(or $(WITH_MOCK),$(CUDAARCHS),$(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU))
DEPENDENCIES := $(VENV)/.dependencies-$(PROFILE)
KERNELS := $(VENV)/.kernels-$(if $(WITH_MOCK),mock,host)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("roiserve needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(DEPENDENCIES): pyproject.toml
	$(BIN)/python scripts/install_dependencies.py $(if $(WITH_CUDA),,--cpu-index '$(TORCH_INDEX)') \
		$(if $(filter install,$(PROFILE)),otel pdf video,test)
	touch $@

# Two cards are enough to show that the kernels compile. CMake's cache would keep the last choice
# of nvcc, and MAKEFLAGS would hold the build to two cores. The build gives way to pip, which can
# use only one.
$(KERNELS): $(KERNEL_INPUTS)
	rm -f $(VENV)/.kernels-* build/cp*/CMakeCache.txt
	MAKEFLAGS= nice $(BIN)/python ops/cuda_toolchain.py $(if $(WITH_MOCK),--without-gpu '75-real;90') \
		$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --editable .
	touch $@

$(VENV)/.installed: $(DEPENDENCIES) $(KERNELS)
	$(BIN)/python -c 'from roiserve_ops._native import kernels; print("Built the kernels for", "the CPU and CUDA." if kernels.HAS_CUDA else "the CPU only. To use a GPU later, run: make clean install")'
	echo $(PROFILE) > $@

clean:
	rm -rf build dist $(VENV)/.installed $(VENV)/.dependencies-* $(VENV)/.kernels-*

# Both packages, as wheels and as sources. Each wheel is built from its source archive.
wheel: build/wheel-tools/bin/auditwheel
	rm -rf dist build/dist
	$(<D)/python ops/cuda_toolchain.py --every-gpu $(<D)/python -m build --outdir build/dist .
	$(<D)/python -m build --outdir dist clients/python
	PATH="$(CURDIR)/$(<D):$$PATH" auditwheel repair --wheel-dir dist build/dist/*.whl
	mv build/dist/*.tar.gz dist/

build/wheel-tools/bin/auditwheel:
	$(PYTHON) -m venv build/wheel-tools
	$(@D)/pip install --quiet 'auditwheel>=6.4' build patchelf

# Much of the suite uses one core, so two files run at a time. Idle threads must not spin.
# Its many servers start sooner with their bytecode cached.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test: install-all stock-clients $(if $(shell command -v npm),clients/node/node_modules)
	$(PYTEST) $(ARGS)

# With CI unset, a test that lacks a program skips.
quick-test: install-tests
	CI= $(PYTEST) -m "not slow and not hub" $(ARGS)

# Stock clients for the tests. Their pins differ from ours, so each gets a folder of its own.
stock-clients: build/kserve build/supervision build/tritonclient

build/tritonclient: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --target $@ 'tritonclient[grpc,http]'

build/kserve: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --target $@ 'kserve; python_version < "3.14"'

build/supervision: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --target $@ supervision

# The rivals' own environment, which falls back on ours for PyTorch.
build/peers: | install-tests
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet litserve nncf nvidia-pytriton openvino
	echo "import site; site.addsitedir('$$(echo $(CURDIR)/$(VENV)/lib/*/site-packages)')" \
		> $$(echo $@/lib/*/site-packages)/ours.pth

# Needs Debian's libopencv-contrib-dev.
build/opencv_dpm: benchmarks/opencv_dpm.cpp
	$(CXX) -std=c++20 -O2 -isystem /usr/include/opencv4 $< -o $@ -lopencv_dpm -lopencv_imgcodecs -lopencv_core

build/tools:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge \
		docker-compose grpcurl kubernetes-helm mediamtx 'nginx>=1.28' python=3.9 pip seaweedfs

# The real frameworks, each alone in an environment as old as its users'.
frameworks: build/detectron2 build/mmdetection

build/detectron2:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge \
		python=3.10 'detectron2=0.6=cpu*' 'setuptools<80'

build/mmdetection:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge \
		python=3.8 mmdet=3.3 'mmcv=2.1=cpu*'

clients/node/node_modules: clients/node/package-lock.json
	cd clients/node && npm ci --ignore-scripts --no-audit --no-fund

lint: install-tests clients/node/node_modules
	$(BIN)/pip install --quiet $$($(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["dependency-groups"]["lint"])')
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	npm --prefix clients/node run --silent lint

# Generated code needs a protobuf at least as new as its generator, so the generator is an old one.
proto: clients/node/node_modules
	npm --prefix clients/node run --silent generate
	test -d build/protoc || $(BIN)/pip install --quiet --no-deps --target build/protoc grpcio-tools==1.66.2
	PYTHONPATH=build/protoc $(BIN)/python -m grpc_tools.protoc -I proto \
		--python_out=build --pyi_out=build roiserve/v1/detection.proto inference/inference.proto
	mv build/roiserve/v1/detection_pb2.py* clients/python/roiserve_common/proto/
	@# A pool of its own, or tritonclient could not be imported beside it.
	sed -i 's/_descriptor_pool.Default()/_descriptor_pool.DescriptorPool()/' build/inference/inference_pb2.py
	mv build/inference/inference_pb2.py* server/roiserve/api/grpc/open_inference/

# No wheel has ONNX Runtime's headers, but conda-forge does.
check-ort-api:
	test -d build/ort/include || micromamba create --quiet --yes --no-deps --prefix $(CURDIR)/build/ort \
		--channel conda-forge 'onnxruntime-cpp=*=*cpu*'
	$(CXX) -std=c++20 -fsyntax-only -I ops/csrc -I build/ort/include/onnxruntime/core/session \
		tests/ops/ort_api_check.cpp

check-workflows: build/actionlint
	PATH="$(CURDIR)/$</bin:$$PATH" actionlint .github/workflows/*.yml

build/actionlint:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge actionlint shellcheck

image-check:
	bash tests/deploy/image-check.sh $(ARGS)

# Installs can be chosen: make package-check ARGS="wheel"
package-check:
	PYTHON=$(PYTHON) bash tests/deploy/package-check.sh $(ARGS)

# Needs Python 3.12. Tests can be chosen: make floor-check ARGS=tests/server/api/http
floor-check:
	bash tests/deploy/floor-check.sh $(ARGS)

# Steps can be chosen: make gpu-check ARGS="operators serving"
gpu-check: $(if $(wildcard $(VENV)/.installed),$(if $(filter mock,$(DEVICE)),install-all,install-tests))
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

# What a stock PyTorch image lacks, to carry to a machine with no network.
gpu-wheels:
	$(PYTHON) -m pip download --quiet --only-binary=:all: --python-version 3.12 \
		--platform manylinux2014_x86_64 --dest build/wheels \
		httptools pydantic python-multipart starlette uvicorn uvloop
	$(PYTHON) -m pip download --quiet --no-deps --dest build/wheels \
		grpcio-health-checking==1.66.2 grpcio-reflection==1.66.2
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 --dest build/wheels \
		'pillow-heif<1.5' pycocotools imagecodecs==2026.3.6 tifffile==2026.3.3
