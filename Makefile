# Set-up that is slow to make is kept for each user in $(RLJOB_CACHE). See docs/contributing/testing.md.
export RLJOB_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/rljob
override GPU := $(filter-out 0,$(GPU))
export GPU

REGISTRY ?= localhost
TAG ?= $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
DOCKER ?= docker
CLUSTER_SH := e2e/cluster/cluster.sh

.PHONY: help install demo shell demo-down test quick lint e2e soak crds images push clean clean-cache

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z][a-z0-9 -]+:.*## / { printf "%-15s %s\n", $$1, $$2 }' Makefile

install: ## Create .venv, with rljob and a vllm that works on this computer
	@hack/install.sh

demo: install ## Start a cluster and watch a model learn (GPU=1 on a GPU host)
	@e2e/demo/demo.sh

shell: ## Open a shell in which kubectl, kubectl rljob and helm reach the demo's cluster
	@$(CLUSTER_SH) run env PATH="$(CURDIR)/.venv/bin:$(RLJOB_CACHE)/bin:$$PATH" bash

demo-down: ## Remove the demo's cluster
	@$(CLUSTER_SH) down

test: install ## Run lint, types and every tier of tests but soak (or TIERS="...")
	@hack/test.sh $(TIERS)

quick lint e2e: install ## Run that tier alone
	@hack/test.sh $@

soak: install ## Run the long chaos, disruption and learning runs
	@hack/test.sh soak soak-e2e

crds: install ## Generate the CRD, the chart's copy and the field reference from the API models
	.venv/bin/python -m rljob.api.generators.crd

images: ## Build the operator and trainer images, named by REGISTRY and TAG
	$(DOCKER) build --target operator -t $(REGISTRY)/rljob-operator:$(TAG) .
	$(DOCKER) build --target trainer -t $(REGISTRY)/rljob-trainer:$(TAG) .

push: images ## Build and push them
	$(DOCKER) push $(REGISTRY)/rljob-operator:$(TAG)
	$(DOCKER) push $(REGISTRY)/rljob-trainer:$(TAG)

clean: ## Remove .venv and the checkout's caches
	rm -rf .venv dist .hypothesis .*_cache

clean-cache: clean ## Also remove every cluster and all cached set-up
	@for folder in "$(RLJOB_CACHE)"/clusters/*/; do \
	  [ ! -d "$$folder" ] || CLUSTER=$$(basename "$$folder") $(CLUSTER_SH) down || exit; \
	done
	rm -rf $(foreach part,bin clusters compiled images locks python tools,"$(RLJOB_CACHE)/$(part)")
