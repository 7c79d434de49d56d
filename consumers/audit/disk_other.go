//go:build !unix

package audit

// syncFolder does nothing, since only Unix can sync a folder.
func syncFolder(string) error { return nil }
