package keys

func allocate(size int) (block []byte, free func()) { return make([]byte, size), func() {} }
