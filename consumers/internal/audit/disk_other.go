//go:build !unix

package audit

import "os"

// Only Unix has these two, so elsewhere a folder must be given to one process at a time.

func lock(*os.File) error { return nil }

func syncFolder(string) error { return nil }
