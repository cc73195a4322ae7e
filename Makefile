PYTHON ?= python3
VENV ?= .venv
# Another supported Keras: make test VENV=.venv-3.15 PIN='keras==3.15.*'
PIN ?= keras
EXTRAS ?= dev
# The PyTorch that tests/extras runs the zoo on.
TORCH ?= torch==2.13.0
LOWEST ?= .venv-lowest
BIN := $(VENV)/bin

# A strict editable install, which mypy needs, links the files one by one.
# The stamp is named after the file list, so a new file reinstalls.
FILES := $(shell find pruning data models gin_configs -name '*.py' -o -name '*.gin' | sort)
INSTALLED := $(VENV)/installed-$(firstword $(shell echo $(FILES) | cksum))

.PHONY: install demo docs lint test test-extras test-lowest install-lowest format

install: $(INSTALLED)

$(INSTALLED): setup.py
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -e '.[$(EXTRAS)]' '$(PIN)' $(PIP_FLAGS) --config-settings editable_mode=strict
	rm -f $(VENV)/installed-*
	touch $@

demo: install
	$(BIN)/unitprune demo

docs: install
	$(BIN)/python docs/make_api.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p unitprune
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile

# keras-hub needs Keras 3.15, so the extras get an environment of their own.
# They also compare PyTorch and JAX with TensorFlow, on the whole zoo.
test-extras:
	$(MAKE) install VENV=.venv-extras EXTRAS=dev,hub,rl PIP_FLAGS='$(TORCH)'
	.venv-extras/bin/pytest -q -n 2 --dist loadfile tests/extras

# A fresh environment with every extra, and each requirement at its lower bound.
install-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	grep -oE '[A-Za-z0-9_-]+>=[0-9][0-9a-z.]*' setup.py | sed 's/>=/==/' > $(LOWEST)/bounds.txt
	$(MAKE) install VENV=$(LOWEST) EXTRAS=dev,hub,rl,cub200 PIP_FLAGS='-c $(LOWEST)/bounds.txt $(TORCH)'

test-lowest: install-lowest
	$(MAKE) test VENV=$(LOWEST)
	$(LOWEST)/bin/pytest -q -n 2 --dist loadfile tests/extras

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
