//go:build !unix

package listen

import "math"

// DescriptorLimit is how many files and sockets the process may have open. This system has no such limit.
func DescriptorLimit() int { return math.MaxInt32 }
