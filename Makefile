# make demo | test | test-all | lint | bench | gpu-check | gpu-bundle
# make scrape | clean-text | dedup | tokenizer | pack | train | eval | export | report | all | deploy CONFIG=configs/x.yaml

PYTHON ?= $(shell command -v python3.11 || command -v python3.12 || echo python3)
VENV ?= .venv
CONFIG ?= configs/laptop.yaml
# Overrides, such as SET="train.steps=200 seed=1".
SET ?=
DATA ?= $(or $(MALLAM_TEST_DATA),data)
BENCH ?=
# Further arguments for pytest, such as a folder.
TESTS ?=
# Put before whatever starts Ray, a crawl or a server in tests and benchmarks: a network sandbox, say.
SANDBOX ?=
# The Python of the machine that the GPU bundle is for.
BUNDLE_PYTHON ?= 3.12

BIN := $(VENV)/bin
PIP := $(BIN)/pip install --disable-pip-version-check -c constraints.txt
RUN := -c "$(CONFIG)" $(foreach override,$(SET),--set '$(override)')
MANIFESTS := build/k8s/$(basename $(notdir $(CONFIG)))
INSTALLED := $(VENV)/installed
INSTALLED_DEV := $(VENV)/installed-dev
STAGES := scrape dedup tokenizer pack train finetune eval export report plan drill status

.PHONY: demo install install-dev test test-slow test-all lint docs bench bench-train gpu-check gpu-bundle test-gpu-bundle clean-text all deploy undeploy kustomize
.PHONY: $(STAGES)

demo: $(INSTALLED)
	$(BIN)/mallam demo runs/demo

install: $(INSTALLED)
install-dev: $(INSTALLED_DEV)

# mosaicml-streaming pins an old transformers and needs torchvision, so it comes without its dependencies.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) -e ".[remote]"
	$(PIP) --no-deps mosaicml-streaming
	touch $@

$(INSTALLED_DEV): $(INSTALLED)
	$(PIP) -e ".[remote,dev]"
	touch $@

$(STAGES): $(INSTALLED)
	$(BIN)/mallam $@ $(RUN)

clean-text: $(INSTALLED)
	$(BIN)/mallam clean $(RUN)

all: $(INSTALLED)
	$(BIN)/mallam run $(RUN)

deploy: $(INSTALLED)
	$(BIN)/mallam k8s render $(RUN) --out "$(MANIFESTS)"
	kubectl apply -k "$(MANIFESTS)"

undeploy:
	test -d "$(MANIFESTS)" || $(BIN)/mallam k8s render $(RUN) --out "$(MANIFESTS)"
	sh ray_k8s/undeploy.sh "$(MANIFESTS)"

kustomize: $(INSTALLED)
	$(BIN)/mallam k8s render -c configs/mallam-5b.yaml --out ray_k8s/kustomize/mallam-5b
	$(BIN)/mallam k8s render -c configs/mallam-1.1b.yaml -c configs/mallam-3b.yaml --out ray_k8s/kustomize/mallam-1.1b-3b

test: $(INSTALLED_DEV)
	$(SANDBOX) $(BIN)/pytest -q -m "not slow" -n 2 --dist loadfile --durations=10 $(TESTS)

test-slow: $(INSTALLED_DEV)
	$(SANDBOX) $(BIN)/pytest -q -m slow --durations=20 $(TESTS)

test-all: test test-slow

lint: $(INSTALLED_DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(INSTALLED)
	$(BIN)/python docs/write_config_reference.py

bench: $(INSTALLED_DEV)
	$(BIN)/python -m benchmarks $(BENCH) --prepare
	$(SANDBOX) $(BIN)/python -m benchmarks $(BENCH) --data "$(DATA)"

bench-train: $(INSTALLED)
	$(SANDBOX) $(BIN)/python -m benchmarks train --data "$(DATA)"

gpu-check: $(INSTALLED)
	$(SANDBOX) $(BIN)/python -m benchmarks.gpu_check

gpu-bundle: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu_bundle build/gpu-bundle $(BUNDLE_PYTHON)

# Runs the bundle as a cluster's node would. It downloads torch with CUDA, about 3 GB.
test-gpu-bundle: gpu-bundle
	python$(BUNDLE_PYTHON) -m venv --clear .tools/gpu-node
	.tools/gpu-node/bin/pip install -q --disable-pip-version-check "torch==2.11.*" "transformers==5.17.*"
	PYTHON=.tools/gpu-node/bin/python $(SANDBOX) sh build/gpu-bundle/run.sh
