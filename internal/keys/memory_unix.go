//go:build unix

package keys

import "syscall"

// allocate returns memory that the garbage collector neither counts nor frees.
func allocate(size int) (block []byte, free func()) {
	block, err := syscall.Mmap(-1, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		panic("keys: out of memory: " + err.Error()) // Go's own allocator ends the process too.
	}
	return block, func() { _ = syscall.Munmap(block) } // It fails only for memory that is not mapped.
}
