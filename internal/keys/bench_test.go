package keys

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"testing"

	"github.com/weir/weir/internal/check"
)

func BenchmarkFind(b *testing.B) {
	for _, count := range []int{100, 1_000_000} {
		live, t := new(Live), newTable()
		live.table.Store(t)
		var inUse []string
		for n := range count {
			entry := Entry{SHA256: check.KeyDigest(strconv.Itoa(n)), At: 1, Tenant: "tenant", User: "user", Name: "production server"}
			if t.apply(&entry); n%100 == 0 {
				inUse = append(inUse, entry.SHA256)
			}
		}
		b.Run(fmt.Sprint(count, " keys"), func(b *testing.B) {
			for b.Loop() {
				if _, hash := live.Find(inUse[rand.IntN(len(inUse))]); hash == "" {
					b.Fatal("a key is missing")
				}
			}
		})
	}
}
