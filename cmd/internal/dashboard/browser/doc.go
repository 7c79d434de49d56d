// Package browser holds the tests that drive the dashboard in headless Chromium. It is a module of
// its own, so that the browser's driver stays out of Weir's dependencies.
package browser
