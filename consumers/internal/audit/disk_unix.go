//go:build unix

package audit

import (
	"errors"
	"os"
	"syscall"
)

// lock fails if another process holds the file. A process that dies lets go.
func lock(file *os.File) error { return syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) }

// syncFolder makes the names of a folder's files last through a power cut.
func syncFolder(path string) error {
	folder, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}
