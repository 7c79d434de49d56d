package broker

import "golang.org/x/sys/windows"

// diskSpace returns how many bytes this process may still write to a folder's disk, and that disk's size.
func diskSpace(dir string) (free, total uint64, err error) {
	path, err := windows.UTF16PtrFromString(dir)
	if err == nil {
		err = windows.GetDiskFreeSpaceEx(path, &free, &total, nil)
	}
	return free, total, err
}
