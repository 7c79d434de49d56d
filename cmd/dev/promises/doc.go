// Package promises holds the tests that compare this checkout with its releases. A program that follows the
// last release's user docs must keep working, and all that any release stored must still open.
//
// `make promises` builds each release, lists their folders in WEIR_TEST_RELEASES, oldest first, and runs these
// tests. Without that variable they are skipped, except for the test of the links in the docs.
package promises
