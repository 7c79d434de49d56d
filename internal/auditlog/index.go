package auditlog

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"hash/crc32"
	"io"
	"math"
	"os"
	"path/filepath"
	"time"

	"github.com/go-json-experiment/json"
)

// A day's file is in the order of arrival, and after an outage a record can arrive hours late, so a
// binary search would miss some. An index lists the earliest and the latest time in each block of
// the file instead. It is only a cache: one that is missing, damaged or out of date is made again.

const (
	indexVersion = 1
	// blockBytes is the least size of a block. A block ends at the end of a line.
	blockBytes = 1 << 20
	// checkedBytes is how much of the end of the indexed part is compared, to notice that a file has
	// been replaced, cut or edited. Records have random ids, so any shift changes those bytes.
	checkedBytes = 1 << 10
)

// index describes a day's file from its start. The rest of the file has not been indexed yet.
type index struct {
	Version int     `json:"version"`
	Blocks  []block `json:"blocks"`
	// Checksum is that of the last checkedBytes of the last block.
	Checksum uint32 `json:"checksum"`
}

// block is a run of lines that starts where the block before it ends.
type block struct {
	End int64 `json:"end"`
	// Earliest and Latest are the times of its records, in Unix seconds, rounded down.
	Earliest int64 `json:"earliest"`
	Latest   int64 `json:"latest"`
}

// mayMatch says whether the block can hold a record in the query's range of time.
func (b block) mayMatch(query *Query) bool {
	return b.Latest >= query.Since.Unix() && (query.Until.IsZero() || b.Earliest <= query.Until.Unix())
}

// end is the offset up to which the file is indexed.
func (x *index) end() int64 {
	if len(x.Blocks) == 0 {
		return 0
	}
	return x.Blocks[len(x.Blocks)-1].End
}

func (f Folder) indexFile(day time.Time) string {
	return filepath.Join(string(f), "index", day.Format(time.DateOnly)+".json")
}

// UpdateIndex indexes what has been added to a day's file, so that the next search need not.
func (f Folder) UpdateIndex(ctx context.Context, day time.Time) error {
	file, err := os.Open(f.File(day))
	if err != nil {
		return err
	}
	defer file.Close()
	x := f.loadIndex(day, file)
	for grown := true; grown && err == nil && ctx.Err() == nil; {
		before := x.end()
		err = f.extendIndex(day, file, x, maxIndexedForPage)
		grown = x.end() > before
	}
	return err
}

// loadIndex returns the stored index of a day's file, or an empty one if none fits the file.
func (f Folder) loadIndex(day time.Time, file *os.File) *index {
	var stored index
	data, err := os.ReadFile(f.indexFile(day))
	if err == nil && json.Unmarshal(data, &stored) == nil && stored.Version == indexVersion {
		if checksum, err := checksumBefore(file, stored.end()); err == nil && checksum == stored.Checksum {
			return &stored
		}
	}
	return &index{Version: indexVersion}
}

// extendIndex adds whole blocks to an index, up to about so many bytes of them, and stores it.
func (f Folder) extendIndex(day time.Time, file *os.File, x *index, most int64) error {
	info, err := file.Stat()
	if err != nil || most <= 0 || info.Size()-x.end() < blockBytes {
		return err
	}
	// The draft comes first, so that no work is spent on a folder that cannot be written.
	path := f.indexFile(day)
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return err
	}
	draft, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".*")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	err = x.addBlocks(file, most)
	if err == nil {
		err = json.MarshalWrite(draft, x)
	}
	if err := errors.Join(err, draft.Chmod(0o640), draft.Close()); err != nil {
		return err
	}
	return os.Rename(draft.Name(), path)
}

func (x *index) addBlocks(file *os.File, most int64) (err error) {
	start := x.end()
	next := block{End: start, Earliest: math.MaxInt64, Latest: math.MinInt64}
	lines := scanLines(file, start, math.MaxInt64)
	for x.end()-start < most && lines.Scan() {
		next.End += int64(len(lines.Bytes()))
		if at, found := timestampOf(lines.Bytes()); found {
			next.Earliest, next.Latest = min(next.Earliest, at.Unix()), max(next.Latest, at.Unix())
		} else {
			next.Earliest, next.Latest = math.MinInt64, math.MaxInt64 // Every search will read this block.
		}
		if next.End-x.end() >= blockBytes {
			x.Blocks = append(x.Blocks, next)
			next.Earliest, next.Latest = math.MaxInt64, math.MinInt64
		}
	}
	x.Checksum, err = checksumBefore(file, x.end())
	return errors.Join(lines.Err(), err)
}

func checksumBefore(file *os.File, end int64) (uint32, error) {
	tail := make([]byte, min(max(end, 0), checkedBytes))
	_, err := file.ReadAt(tail, end-int64(len(tail)))
	return crc32.ChecksumIEEE(tail), err
}

// scanLines reads the lines between two offsets, each with its line end. It leaves out a last line
// that has none, since that one is still being written.
func scanLines(file *os.File, start, end int64) *bufio.Scanner {
	lines := bufio.NewScanner(io.NewSectionReader(file, start, end-start))
	lines.Buffer(make([]byte, 64<<10), math.MaxInt)
	lines.Split(func(data []byte, _ bool) (int, []byte, error) {
		length := bytes.IndexByte(data, '\n') + 1
		if length == 0 {
			return 0, nil, nil
		}
		return length, data[:length], nil
	})
	return lines
}

// timestampOf finds the time of a record as Weir writes it, some twenty times faster than decoding
// the line. Callers' text cannot pass for the field, because its quotes are escaped.
func timestampOf(line []byte) (at time.Time, found bool) {
	// No other field's name ends as "timestamp" does, and a search that starts with a rare byte is quicker.
	_, rest, _ := bytes.Cut(line, []byte(`mp":"`))
	text, _, _ := bytes.Cut(rest, []byte(`"`))
	err := at.UnmarshalText(text)
	return at, err == nil
}
