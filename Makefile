.DEFAULT_GOAL := help
.PHONY: help build run demo test lint bench redis

GOLANGCI_LINT_VERSION := 2.12.2
GOLANGCI_LINT := $(CURDIR)/.tools/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint
PEERBENCH := internal/peerbench

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "  make %-6s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: ## Build bin/weir
	go build -o bin/weir ./cmd/weir

run: build ## Start Weir; add flags with ARGS="--redis redis://127.0.0.1"
	exec bin/weir serve $(ARGS)

demo: ## Start Weir with sample traffic, to be watched on its dashboard
	go run ./internal/demo $(ARGS)

test: redis ## Run the Go tests; add flags with TESTFLAGS=-race
	WEIR_TEST_REQUIRE="redis-server $$WEIR_TEST_REQUIRE" go test $(TESTFLAGS) ./...

lint: $(GOLANGCI_LINT) ## Run gofmt, go vet and golangci-lint
	@unformatted=$$(git ls-files '*.go' | xargs gofmt -l); test -z "$$unformatted" || { echo "gofmt: $$unformatted"; exit 1; }
	go vet ./...
	$(GOLANGCI_LINT) run
	cd $(PEERBENCH) && go vet ./... && $(GOLANGCI_LINT) run

bench: redis ## Measure Weir beside its peers; add flags with ARGS="-rounds 7"
	cd $(PEERBENCH) && go run . $(ARGS)

redis: ## Install redis-server if it is missing
	@command -v redis-server >/dev/null || $(MAKE) --no-print-directory install-redis

install-redis:
	@if command -v apt-get >/dev/null; then \
		echo "redis-server is missing; installing it with apt-get"; \
		sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
		$$sudo apt-get update -qq && $$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-server; \
	elif command -v brew >/dev/null; then \
		echo "redis-server is missing; installing it with Homebrew"; \
		brew install redis; \
	else \
		echo "redis-server is missing; install Redis 7 or later, and run this again" >&2; exit 1; \
	fi

$(GOLANGCI_LINT):
	GOBIN=$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(GOLANGCI_LINT_VERSION)
