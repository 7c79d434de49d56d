// Package release tests what `make dist` builds, as someone who has only those files would use it.
// `make test-dist` runs it. Without WEIR_TEST_DIST, which names their folder, its tests are skipped.
package release
