package rig

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/retry"
)

const (
	markersKey     = "soak:markers"
	markerInterval = 100 * time.Millisecond
	bufferInterval = 700 * time.Millisecond
	unpublishedUse = "weir_usage_unpublished_seconds"
)

// Watch records, until ctx ends, the evidence from which the judgement learns what a fault may have lost:
// the markers and replies of each Redis, and the readings of each Weir's buffer of events.
func (r *Rig) Watch(ctx context.Context, clock history.Clock, h *history.History) {
	h.Markers, h.Buffers = map[string][]history.Marker{}, map[string][]history.BufferReading{}
	var mu sync.Mutex
	var watchers sync.WaitGroup
	for _, name := range redisNames {
		watchers.Go(func() {
			markers := r.writeMarkers(ctx, clock, name)
			mu.Lock()
			defer mu.Unlock()
			h.Markers[name] = markers
		})
	}
	for _, name := range weirNames {
		watchers.Go(func() {
			readings := r.readBuffer(ctx, clock, name)
			mu.Lock()
			defer mu.Unlock()
			h.Buffers[name] = readings
		})
	}
	watchers.Wait()
	h.RedisReplies = r.network.redisRepliesSince(clock.Start)
}

func markerName(server string, sent time.Duration) string {
	return fmt.Sprint(server, " ", int64(sent))
}

func (r *Rig) writeMarkers(ctx context.Context, clock history.Clock, name string) (markers []history.Marker) {
	for {
		sent := clock.Now()
		err := r.redis[name].SAdd(ctx, markersKey, markerName(name, sent)).Err()
		if err == nil || redis.HasErrorPrefix(err, "READONLY") {
			markers = append(markers, history.Marker{Span: history.Span{From: sent, To: clock.Now()}, Written: err == nil})
		}
		if retry.Sleep(ctx, markerInterval) != nil {
			return markers
		}
	}
}

func (r *Rig) readBuffer(ctx context.Context, clock history.Clock, name string) (readings []history.BufferReading) {
	for {
		sent := clock.Now()
		gauges, err := r.gauges(ctx, name)
		if buffered, reported := gauges["weir_events_buffered"]; err == nil && reported {
			readings = append(readings, history.BufferReading{
				Span: history.Span{From: sent, To: clock.Now()}, Empty: buffered == 0,
				UnpublishedUse: time.Duration(gauges[unpublishedUse] * float64(time.Second)),
			})
		}
		if retry.Sleep(ctx, bufferInterval) != nil {
			return readings
		}
	}
}

// FindSurvivors notes in the history which markers the primary still has. Watch must have returned.
func (r *Rig) FindSurvivors(ctx context.Context, h *history.History) (problems []string) {
	primary, err := r.primary(ctx)
	if err != nil {
		return []string{err.Error()}
	}
	survivors, err := r.redis[primary].SMembersMap(ctx, markersKey).Result()
	if err != nil {
		return []string{"read the markers: " + err.Error()}
	}
	for name, markers := range h.Markers {
		for i := range markers {
			_, markers[i].Survived = survivors[markerName(name, markers[i].From)]
		}
	}
	return nil
}

// BufferedEvents lists the Weir processes whose events and metered use are not all known to be in JetStream.
func (r *Rig) BufferedEvents(ctx context.Context) (problems []string) {
	for _, name := range weirNames {
		if gauges, err := r.gauges(ctx, name); err != nil || gauges["weir_events_buffered"] > 0 || gauges[unpublishedUse] > 0 {
			problems = append(problems, name+" still has events to publish")
		}
	}
	return problems
}

// ReadAuditLogs puts each Weir's records of refusals in the history, up to the first one of lastUser. It
// is a problem if a log has not got that far.
func (r *Rig) ReadAuditLogs(h *history.History, lastUser string) (problems []string) {
	h.AuditLogs = map[string][]history.AuditRecord{}
	for _, name := range weirNames {
		records, err := readRefusals(string(auditlog.In(r.parts[name].dir)))
		last := slices.IndexFunc(records, func(record history.AuditRecord) bool { return record.User == lastUser })
		switch {
		case err != nil:
			problems = append(problems, fmt.Sprintf("the audit log of %s: %v", name, err))
		case last < 0:
			problems = append(problems, fmt.Sprintf("the audit log of %s has not caught up", name))
		default:
			records = records[:last]
		}
		h.AuditLogs[name] = records
	}
	return problems
}

// readRefusals reads the files itself, since a search might hide a record that was written twice.
func readRefusals(dir string) (records []history.AuditRecord, err error) {
	files, err := filepath.Glob(filepath.Join(dir, "*.jsonl"))
	if err != nil {
		return nil, err
	}
	for _, file := range files {
		data, err := os.ReadFile(file)
		if err != nil {
			return records, err
		}
		for line := range bytes.Lines(data) {
			var record auditlog.Record
			if err := json.Unmarshal(line, &record); err != nil {
				return records, err
			}
			if record.Action == "rate_limited" {
				records = append(records, history.AuditRecord{ID: record.ID, User: record.PersonID, Count: record.Count})
			}
		}
	}
	return records, nil
}
