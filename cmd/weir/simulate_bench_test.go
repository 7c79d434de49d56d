package main

import (
	"bufio"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime/metrics"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/simulate"
)

// benchLines gives each format's line, from a time, an address and the number of an item.
var benchLines = map[string]func(w io.Writer, at time.Time, address string, item int){
	"weir": func(w io.Writer, at time.Time, address string, _ int) {
		fmt.Fprintf(w, `{"time":%q,"check":{"resource":"http","operation":"read","ip":%q,"attrs":{"credential":"none"}}}`+"\n",
			at.Format(time.RFC3339Nano), address)
	},
	"combined": func(w io.Writer, at time.Time, address string, item int) {
		fmt.Fprintf(w, `%s - - [%s] "GET /items/%d?view=full HTTP/1.1" 200 512 "https://app.example/" "Mozilla/5.0 (X11; Linux x86_64)"`+"\n",
			address, at.Format("02/Jan/2006:15:04:05 -0700"), item)
	},
	"traefik-json": func(w io.Writer, at time.Time, address string, item int) {
		fmt.Fprintf(w, `{"ClientAddr":"%[1]s:50000","ClientHost":%[1]q,"ClientPort":"50000","ClientUsername":"-","DownstreamContentSize":512,`+
			`"DownstreamStatus":200,"Duration":812345,"OriginContentSize":512,"OriginDuration":712345,"OriginStatus":200,"Overhead":100000,`+
			`"RequestAddr":"app.example","RequestContentSize":0,"RequestCount":7,"RequestHost":"app.example","RequestMethod":"GET",`+
			`"RequestPath":"/items/%[3]d?view=full","RequestPort":"-","RequestProtocol":"HTTP/1.1","RequestScheme":"http","RetryAttempts":0,`+
			`"RouterName":"app@file","ServiceAddr":"10.0.0.2:3000","ServiceName":"app@file","ServiceURL":"http://10.0.0.2:3000",`+
			`"StartLocal":%[2]q,"StartUTC":%[2]q,"entryPointName":"web","level":"info","msg":"","time":%[2]q}`+"\n",
			address, at.Format(time.RFC3339Nano), item)
	},
	"caddy-json": func(w io.Writer, at time.Time, address string, item int) {
		fmt.Fprintf(w, `{"level":"info","ts":%.6[2]f,"logger":"http.log.access.log0","msg":"handled request","request":{"remote_ip":%[1]q,`+
			`"remote_port":"50000","client_ip":%[1]q,"proto":"HTTP/1.1","method":"GET","host":"app.example","uri":"/items/%[3]d?view=full",`+
			`"headers":{"User-Agent":["Mozilla/5.0 (X11; Linux x86_64)"],"Accept":["*/*"],"Accept-Encoding":["gzip"]}},"bytes_read":0,`+
			`"user_id":"","duration":0.000812345,"size":512,"status":200,"resp_headers":{"Server":["Caddy"],"Content-Length":["512"]}}`+"\n",
			address, float64(at.UnixMicro())/1e6, item)
	},
}

// BenchmarkSimulate runs `weir simulate --preset platform` on a file of b.N lines, so -benchtime=1000000x
// asks for a million. The traffic is 1,000 requests a second from 20,000 addresses, a few of which
// send much of it, and each line is up to a second out of order.
func BenchmarkSimulate(b *testing.B) {
	for _, format := range simulate.Formats {
		b.Run(format, func(b *testing.B) {
			path := filepath.Join(b.TempDir(), "traffic")
			file, err := os.Create(path)
			testenv.Must(b, err)
			buffered, random := bufio.NewWriter(file), rand.New(rand.NewPCG(1, 2))
			callers := rand.NewZipf(random, 1.1, 50, 19_999)
			for i := range b.N {
				caller := callers.Uint64()
				at := testenv.Epoch.Add(time.Duration(i+random.IntN(1000)) * time.Millisecond)
				benchLines[format](buffered, at, fmt.Sprintf("198.18.%d.%d", caller/256, caller%256), i)
			}
			testenv.Must(b, buffered.Flush())
			testenv.Must(b, file.Close())

			var out strings.Builder
			peakBytes := watchHeap()
			b.ResetTimer()
			run(b.Context(), []string{"simulate", path, "--format", format, "--preset=platform", "--json"}, terminal{&out, &out})
			b.StopTimer()
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "lines/s")
			b.ReportMetric(float64(peakBytes())/1e6, "peak-heap-MB")
			if !strings.HasPrefix(out.String(), fmt.Sprintf(`{"checks":%d,`, b.N)) {
				b.Fatalf("%.300s", out.String())
			}
		})
	}
}

// watchHeap samples the heap, garbage included, until the returned function is called for the most.
func watchHeap() (peakBytes func() uint64) {
	result := make(chan uint64)
	go func() {
		var peak uint64
		for sample := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}; ; {
			metrics.Read(sample)
			peak = max(peak, sample[0].Value.Uint64())
			select {
			case result <- peak:
				return
			case <-time.After(10 * time.Millisecond):
			}
		}
	}()
	return func() uint64 { return <-result }
}
