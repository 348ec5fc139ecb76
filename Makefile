# The demo's Triton needs Python 3.11 or 3.12. Name another with `make PYTHON=...`.
PYTHON ?= $(shell for python in python3 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 13))' 2>/dev/null \
	&& echo $$python && break; done)
BIN = .venv/bin
TOKENIZERS_1 = 1.0.1
INSTALL = $(BIN)/python -m pip install --constraint constraints.txt --editable

.PHONY: demo bench test test-fast test-properties browser redis tools lint constraints

demo: .venv/demo-installed
	exec $(BIN)/triton-gateway demo $(FLAGS)

test: .venv/dev-installed .venv/vllm/installed browser redis tools
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(FLAGS)

# For work in progress. The ignored folders have only slow tests, and take seconds to import torch.
test-fast: .venv/dev-installed
	$(BIN)/pytest -m "not slow" --ignore tests/cpu --ignore tests/guides --ignore tests/grammar $(FLAGS)

# The property tests alone, with fresh seeds and FACTOR times as many examples.
FACTOR ?= 10
test-properties: .venv/dev-installed
	PROPERTY_FACTOR=$(FACTOR) $(BIN)/pytest -m "hypothesis or property" $(FLAGS)

# For the playground's test: the machine's Chromium, or Debian's if we are root, or Playwright's.
browser: .venv/dev-installed
	@command -v chromium > /dev/null \
		|| { test "$$(id -u)" = 0 && grep -qs ^ID=debian /etc/os-release \
			&& apt-get update -qq && apt-get install -y -qq chromium; } \
		|| $(BIN)/playwright install chromium

# For the tests of --limits-store: the machine's Redis, or Debian's if we are root.
redis:
	@command -v redis-server > /dev/null \
		|| { test "$$(id -u)" = 0 && apt-get update -qq && apt-get install -y -qq redis-server; } \
		|| { echo 'The tests need redis-server. Install it with your package manager.'; exit 1; }

# For the tests of the chart and the alerts: the machine's helm and promtool, or else conda-forge's
# helm and Debian's promtool, which is unpacked and not installed, since that would start Prometheus.
tools: export PATH := $(PATH):$(CURDIR)/.venv/tools/bin
tools: | $(BIN)/pip
	@command -v helm > /dev/null \
		|| micromamba create --quiet --yes --prefix "$(CURDIR)/.venv/tools" --channel conda-forge kubernetes-helm \
		|| { echo 'The tests need helm. Install it, or micromamba.'; exit 1; }
	@command -v promtool > /dev/null \
		|| { mkdir -p .venv/tools/bin && cd .venv/tools && { test "$$(id -u)" != 0 || apt-get update -qq; } \
			&& apt-get download -qq prometheus && dpkg-deb --extract prometheus_*.deb debian \
			&& mv debian/usr/bin/promtool bin && rm -r debian prometheus_*.deb; } \
		|| { echo 'The tests need promtool. Install it with your package manager.'; exit 1; }

lint: .venv/dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy model_repository/vllm_tokens/1
	$(BIN)/lint-imports

# The peer has an environment of its own, and so has the gateway: a plain install, as users have.
# Triton and vLLM are those of the tests.
bench: .venv/vllm/installed
	$(PYTHON) -m venv .venv/peer && .venv/peer/bin/pip install --constraint constraints.txt \
		--requirement benchmarks/speed/requirements.txt
	$(PYTHON) -m venv .venv/plain && .venv/plain/bin/pip install --constraint constraints.txt .
	.venv/peer/bin/python benchmarks/speed/table.py .venv/plain/bin/triton-gateway $(FLAGS)

# Pins what is installed, by name and version alone. tokenizers gets a range: transformers needs
# its 0.x, and an install without transformers takes the newest.
constraints:
	$(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip \
		| sed 's/+.*//; s/^tokenizers==\(.*\)/tokenizers>=\1,<=$(TOKENIZERS_1)/' > constraints.txt

.venv/demo-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[demo]'
	@touch $@

.venv/dev-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[demo,dev]'
	@touch .venv/demo-installed $@

.venv/vllm/installed: tests/support/vllm_on_cpu.sh .venv/dev-installed
	tests/support/vllm_on_cpu.sh .venv/vllm .venv
	@touch $@

$(BIN)/pip:
	@test "$$(uname)" = Linux -a -n "$(PYTHON)" || { \
		echo 'This needs Linux and Python 3.11 or 3.12. Elsewhere, run `docker compose up`.'; exit 1; }
	$(PYTHON) -m venv .venv
