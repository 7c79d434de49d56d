// Package promises holds the tests that compare this checkout with the last release. A program
// written against that release must keep working, and all that it stored must still open.
//
// `make promises` unpacks the release's source, names its folder in WEIR_TEST_RELEASED and runs these
// tests. Without that variable they are skipped.
package promises
