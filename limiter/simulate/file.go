package simulate

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxLineBytes is as much as Go's servers accept in the headers of a request, all of which Caddy logs.
const maxLineBytes = 1 << 20

// blanks has the zero byte, with which a log begins if it was truncated while its server held it open.
const blanks = " \t\r\n\x00"

var errLineTooLong = fmt.Errorf("it is longer than %d bytes", maxLineBytes)

// file is one input, read a line at a time.
type file struct {
	name string
	// size is the stored size, or -1 for a pipe.
	size       int64
	text       *bufio.Reader
	close      func()
	lineNumber int64
	wrappers   unwrapper
	// next is the call that has been read but not yet passed on. It has no Asked if there is none.
	next Call
}

// openFile adds each byte that is read of the stored file to readBytes.
func openFile(path string, stdin io.Reader, readBytes *atomic.Int64) (*file, error) {
	f, content := &file{name: "standard input", size: -1, close: func() {}}, stdin
	if path != "-" {
		stored, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		f.name, f.close, content = path, func() { stored.Close() }, stored
		if info, err := stored.Stat(); err == nil && info.Mode().IsRegular() {
			f.size = info.Size()
		}
	}
	const bufferBytes = 64 << 10
	content = bufio.NewReaderSize(countingReader{content, readBytes}, bufferBytes)
	if strings.EqualFold(filepath.Ext(path), ".gz") && f.size != 0 {
		var err error
		if content, err = gzip.NewReader(content); err != nil {
			f.close()
			return nil, fmt.Errorf("%s: %w", path, err)
		}
	}
	f.text = bufio.NewReaderSize(transform.NewReader(content, unicode.BOMOverride(transform.Nop)), bufferBytes)
	return f, nil
}

// readLine returns the next line that is not blank, without its wrapper and outer spaces. It is valid until
// the next call. After [errLineTooLong], reading can go on.
func (f *file) readLine() ([]byte, error) {
	for {
		f.lineNumber++
		line, err := f.text.ReadSlice('\n')
		if errors.Is(err, bufio.ErrBufferFull) {
			line, err = f.readLongLine(line)
		}
		if err != nil && !errors.Is(err, io.EOF) {
			return nil, err
		}
		line, tooLong := f.wrappers.unwrap(bytes.TrimRight(bytes.TrimLeft(line, blanks), "\r\n"))
		if tooLong != nil {
			return nil, tooLong
		}
		if line = bytes.Trim(line, blanks); len(line) > 0 {
			return line, nil
		}
		if err != nil {
			return nil, err
		}
	}
}

// readLongLine reads the rest of a line that did not fit the buffer.
func (f *file) readLongLine(start []byte) ([]byte, error) {
	line, err := bytes.Clone(bytes.TrimLeft(start, "\x00")), bufio.ErrBufferFull
	for errors.Is(err, bufio.ErrBufferFull) {
		var more []byte
		if more, err = f.text.ReadSlice('\n'); len(line) <= maxLineBytes {
			line = bytes.TrimLeft(append(line, more...), "\x00")
		}
	}
	if len(line) > maxLineBytes && (err == nil || errors.Is(err, io.EOF)) {
		return nil, errLineTooLong
	}
	return line, err
}

type countingReader struct {
	io.Reader
	count *atomic.Int64
}

func (c countingReader) Read(into []byte) (int, error) {
	n, err := c.Reader.Read(into)
	c.count.Add(int64(n))
	return n, err
}
