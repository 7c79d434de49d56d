.DEFAULT_GOAL := help
.PHONY: help build dist test-dist run demo test promises soak lint lint-main lint-side-modules bench test-bench redis

GOLANGCI_LINT_VERSION := 2.12.2
GOLANGCI_LINT := $(CURDIR)/.tools/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint
# The linter's cache names files by their full path. Shared between checkouts, it reports findings in
# files that are gone, whose nolint comments it cannot read. So each checkout has its own.
export GOLANGCI_LINT_CACHE := $(CURDIR)/.tools/golangci-lint-cache
APIDIFF_VERSION := v0.0.0-20261121134650-e1094eeca1b5
APIDIFF := $(CURDIR)/.tools/apidiff-$(APIDIFF_VERSION)/apidiff
# The commit of a release for each version of the stored formats, oldest first. `make promises` opens the data
# of each, and compares names with the last.
RELEASES := ca623b7 02a4148
RELEASED := $(RELEASES:%=$(CURDIR)/.tools/released-%)
# These are modules of their own, so that the peers, the browser's driver and the types of Kubernetes
# stay out of Weir's dependencies.
BENCH := cmd/dev/bench
BROWSER := cmd/internal/dashboard/browser
MANIFEST_DECODER := docker/helm/strict
SIDE_MODULES := $(BROWSER) $(MANIFEST_DECODER) $(BENCH)
# What `make dist` builds, and where.
VERSION = $(shell git describe --tags --always --dirty)
PLATFORMS := linux/amd64 linux/arm64 darwin/amd64 darwin/arm64
DIST := dist

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-10s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: ## Build bin/weir
	go build -o bin/weir ./cmd/weir

dist: limiter/ts/node_modules ## Build the release's archives, TypeScript package and checksums in dist/
	.ci/dist "$(DIST)" "$(VERSION)" $(PLATFORMS)

# With cgo left as it is for the tests, nothing is compiled a second time.
test-dist: redis limiter/ts/node_modules ## Build those files for this machine, and test them outside the checkout
	CGO_ENABLED=$$(go env CGO_ENABLED) $(MAKE) dist DIST=.tools/dist PLATFORMS=$$(go env GOOS)/$$(go env GOARCH)
	WEIR_TEST_DIST=$(CURDIR)/.tools/dist WEIR_TEST_REQUIRE=redis-server go test -count=1 $(TESTFLAGS) ./cmd/dev/release

run: build ## Start Weir; add flags with ARGS="--redis redis://127.0.0.1"
	WEIR_GATEWAY=$${WEIR_GATEWAY-127.0.0.1:8470} exec bin/weir serve $(ARGS)

demo: ## Start Weir with sample traffic, to be watched on its dashboard
	go run ./cmd/weir-demo $(ARGS)

# Many tests spend their time waiting for servers, so more packages run at once than a small machine has cores.
# The browser's tests leave out -race, which would cost a minute and mostly watch the browser's driver.
test: redis ## Run the Go tests; add flags with TESTFLAGS=-race
	WEIR_TEST_REQUIRE="redis-server $$WEIR_TEST_REQUIRE" go test -p 4 $(TESTFLAGS) ./...
	cd $(BROWSER) && go test $(filter-out -race,$(TESTFLAGS)) ./...

promises: build redis $(APIDIFF) $(RELEASED:%=%/bin/weir) limiter/ts/node_modules ## Check that the names in the docs stay, and that stored data opens
	PATH="$(dir $(APIDIFF)):$$PATH" WEIR_TEST_RELEASES="$(RELEASED)" WEIR_TEST_REQUIRE="redis-server apidiff" \
		go test -count=1 $(TESTFLAGS) ./cmd/dev/promises

soak: build redis ## Test the guarantees under overlapping faults; add flags with ARGS="--for 1h"
	go build -o bin/weir-soak ./cmd/dev/soak
	exec bin/weir-soak $(ARGS)

lint: lint-main lint-side-modules ## Run gofmt, go vet and golangci-lint

lint-main: $(GOLANGCI_LINT)
	@unformatted=$$(git ls-files '*.go' | xargs gofmt -l); test -z "$$unformatted" || { echo "gofmt: $$unformatted"; exit 1; }
	go vet ./...
	$(GOLANGCI_LINT) run

lint-side-modules: $(GOLANGCI_LINT)
	for module in $(SIDE_MODULES); do (cd $$module && go vet ./... && $(GOLANGCI_LINT) run) || exit 1; done

bench: redis ## Measure Weir beside its peers; add flags with ARGS="-rounds 7"
	cd $(BENCH) && go run . $(ARGS)

test-bench:
	cd $(BENCH) && go test $(TESTFLAGS) .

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

$(APIDIFF):
	GOBIN=$(@D) go install golang.org/x/exp/cmd/apidiff@$(APIDIFF_VERSION)

$(CURDIR)/.tools/released-%/bin/weir:
	mkdir -p $(@D)
	git archive -o $(@D)/source.tar $*
	tar -x -f $(@D)/source.tar -C $(@D)/..
	go build -C $(@D)/.. -o bin/weir ./cmd/weir

limiter/ts/node_modules: limiter/ts/package-lock.json
	cd limiter/ts && npm ci
