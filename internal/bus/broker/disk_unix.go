//go:build unix

package broker

import "syscall"

// diskSpace returns how many bytes this process may still write to a folder's disk, and that disk's size.
func diskSpace(dir string) (free, total uint64, err error) {
	var disk syscall.Statfs_t
	err = syscall.Statfs(dir, &disk)
	return uint64(disk.Bavail) * uint64(disk.Bsize), uint64(disk.Blocks) * uint64(disk.Bsize), err //nolint:unconvert // The types differ by system.
}
