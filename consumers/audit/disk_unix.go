//go:build unix

package audit

import (
	"errors"
	"os"
)

// syncFolder makes the names of a folder's files last through a power cut.
func syncFolder(path string) error {
	folder, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}
